"""Fail unless the installed distribution is the checkout's `moe_kernels`, whole, and nothing else."""

import sys
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parents[1]


def wanted_files() -> set[str]:
    """The checkout's sources, recipes and `py.typed`, by their installed paths."""
    homes = {"moe_kernels": "moe_kernels", "modules": "moe_kernels/modules", "recipes": "moe_kernels/recipes"}
    return {"moe_kernels/py.typed"} | {
        f"{home}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, home in homes.items()
        for pattern in ("*.py", "*.toml")
        for path in (ROOT / folder).rglob(pattern)
    }


def installed_files() -> set[str]:
    """What the distribution put in place, less its metadata, its command and bytecode."""
    return {
        path.as_posix()
        for path in distribution("moe-training-kernels").files or []
        if not (path.parts[0].endswith(".dist-info") or path.name == "moe-train" or path.suffix == ".pyc")
    }


if __name__ == "__main__":
    wanted, installed = wanted_files(), installed_files()
    if installed != wanted:
        sys.exit(f"missing: {sorted(wanted - installed)}\nnot wanted: {sorted(installed - wanted)}")
    print(f"{len(installed)} files installed, all under moe_kernels/")
