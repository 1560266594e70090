"""The data sheet figures of NVIDIA's models."""

from exporter.vendor import Peaks

SOURCE = (
    "Stas Bekman, Machine Learning Engineering (CC BY-SA 4.0), compute/accelerator at 744d01e, which "
    "compiles the vendors' data sheets: https://github.com/stas00/ml-engineering"
)
# fmt: off
CEILINGS = (
    Peaks(name="GB300", match=r"\bGB300\b", mem_bw_gbs=8000, source=SOURCE,
          peak_tflops={"bf16": 2500, "fp16": 2500, "fp8": 5000, "fp4": 15000, "tf32": 1250, "fp32": 80},
          note="bandwidth as the B300's"),
    Peaks(name="GB200", match=r"\bGB200\b", mem_bw_gbs=8000, source=SOURCE,
          peak_tflops={"bf16": 2500, "fp16": 2500, "fp8": 5000, "int8": 5000, "fp4": 10000, "tf32": 1250, "fp32": 80}),
    Peaks(name="B300", match=r"\bB300\b", mem_bw_gbs=8000, source=SOURCE,
          peak_tflops={"bf16": 2250, "fp16": 2250, "fp8": 4500, "tf32": 1125, "fp32": 80}),
    Peaks(name="B200", match=r"\bB200\b", mem_bw_gbs=8000, source=SOURCE,
          peak_tflops={"bf16": 2250, "fp16": 2250, "fp8": 4500, "int8": 4500, "fp4": 9000, "tf32": 1125, "fp32": 80}),
    Peaks(name="H200", match=r"\bH200$", cores=132, mem_bw_gbs=4800, source=SOURCE,
          peak_tflops={"bf16": 989, "fp16": 989, "fp8": 1979, "int8": 1979, "tf32": 494.5, "fp32": 67}),
    Peaks(name="H100", match=r"\bH100 (80GB HBM3|SXM)", cores=132, mem_bw_gbs=3350, source=SOURCE,
          peak_tflops={"bf16": 989, "fp16": 989, "fp8": 1979, "int8": 1979, "tf32": 494.5, "fp32": 67}),
    Peaks(name="H100-PCIe", match=r"\bH100 PCIe", mem_bw_gbs=2000, source=SOURCE,
          peak_tflops={"bf16": 756, "fp16": 756, "fp8": 1513, "int8": 1513, "tf32": 378, "fp32": 51}),
    Peaks(name="A100", match=r"\bA100.SXM4.80GB", cores=108, mem_bw_gbs=2000, source=SOURCE,
          peak_tflops={"bf16": 312, "fp16": 312, "int8": 624, "tf32": 156, "fp32": 19.5}),
    Peaks(name="A100-PCIe", match=r"\bA100 80GB PCIe", cores=108, mem_bw_gbs=1940, source=SOURCE,
          peak_tflops={"bf16": 312, "fp16": 312, "int8": 624, "tf32": 156, "fp32": 19.5}),
    Peaks(name="L40S", match=r"\bL40S\b", mem_bw_gbs=860, source=SOURCE,
          peak_tflops={"bf16": 362, "fp16": 362, "fp8": 733, "int8": 733, "tf32": 183, "fp32": 91.6}),
)
# fmt: on
