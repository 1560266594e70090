"""Compiles the kernel's own declarations of `gpu_metrics`."""

import re
import subprocess

from tests.support import needs


def kernel_header():
    return (needs.kernel() / "include/kgd_pp_interface.h").read_text()


def run_c(tmp_path, declarations, body):
    (tmp_path / "t.c").write_text(
        "#include <stdio.h>\n#include <stddef.h>\n#include <stdint.h>\n#include <string.h>\n"
        f"{declarations}\nint main(void) {{ {body} }}"
    )
    return subprocess.run(
        [needs.compile_c(tmp_path / "t.c", tmp_path / "t")], capture_output=True, check=True
    ).stdout


def metrics_declarations():
    header = kernel_header()
    sizes = re.findall(r"(?m)^#define (?:NUM_|MAX_).*", header)
    partitions = re.findall(r"(?ms)^struct amdgpu_xcp_metrics\w* \{.*?^\};", header)
    return "\n".join(
        [*sizes, *partitions, header[header.index("struct metrics_table_header {") : header.rindex("#endif")]]
    )


def compiled_table(tmp_path, version, fields):
    """The kernel's own struct, with these fields set and all others unsupported."""
    assignments = "".join(f"t.{name} = {value}ull;" for name, value in fields.items())
    body = "struct gpu_metrics_v{}_{} t; memset(&t, 0xff, sizeof t);".format(*version)
    body += "t.common_header = (struct metrics_table_header){{sizeof t, {}, {}}};".format(*version)
    return run_c(tmp_path, metrics_declarations(), f"{body} {assignments} fwrite(&t, sizeof t, 1, stdout);")
