"""Build stand-ins for the CANN libraries, so that torch_npu imports on a machine without them.

Usage: `python stub_cann.py DIR`, then run Python with DIR on LD_LIBRARY_PATH. Needs gcc and nm.
Every stand-in function returns 0, so operator schemas and Meta kernels work and nothing else does.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = ["ascendcl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl"]
VENDOR_SYMBOL = re.compile(r"acl|rt[A-Z]|Hccl|Msprof|_ZN?K?2ge")


def build(folder):
    package = Path(find_spec("torch_npu").origin).parent
    binaries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    undefined = subprocess.check_output(["nm", "-D", "-u", *binaries], text=True).split()
    symbols = sorted({name for name in undefined if VENDOR_SYMBOL.match(name)})
    source = "".join(f"long {name}(void) {{ return 0; }}\n" for name in symbols)
    folder.mkdir(parents=True, exist_ok=True)
    for name in LIBRARIES:
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
