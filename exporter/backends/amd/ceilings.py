"""The data sheet figures of AMD's models."""

from exporter.vendor import Peaks

SOURCE = (
    "Stas Bekman, Machine Learning Engineering (CC BY-SA 4.0), compute/accelerator at 744d01e, which "
    "compiles the vendors' data sheets: https://github.com/stas00/ml-engineering"
)
# fmt: off
CEILINGS = (
    Peaks(name="MI355X", match=r"\bMI355X\b", cores=256, mem_bw_gbs=8000, source=SOURCE,
          peak_tflops={"bf16": 2500, "fp16": 2500, "fp8": 5000, "int8": 5000, "fp4": 10100, "fp32": 157.3}),
    Peaks(name="MI325X", match=r"\bMI325X\b", cores=304, mem_bw_gbs=6000, source=SOURCE,
          peak_tflops={"bf16": 1307, "fp16": 1307, "fp8": 2610, "int8": 2600, "tf32": 653.7, "fp32": 163.4}),
    Peaks(name="MI300X", match=r"\bMI300X\b", cores=304, mem_bw_gbs=5300, source=SOURCE,
          peak_tflops={"bf16": 1307, "fp16": 1307, "fp8": 2610, "int8": 2600, "tf32": 653.7, "fp32": 163.4}),
    Peaks(name="MI250X", match=r"\bMI250X\]?$", cores=110, mem_bw_gbs=1640, source=SOURCE,
          peak_tflops={"bf16": 191.5, "fp16": 191.5, "int8": 191.5, "fp32": 23.95},
          note="one of the module's two dies, each a device"),
)
# fmt: on
