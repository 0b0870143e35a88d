"""Import torch. It loads an installed torch_npu by itself, and where that fails, this names the cause."""

from importlib.metadata import version


def _advice(cause: str) -> str:
    found, plugin = version("torch"), version("torch_npu")
    wanted = plugin.split(".")[:2]
    if found.split(".")[:2] != wanted or "Two accelerators" in cause:
        return f"torch_npu {plugin} needs the CPU build of torch {'.'.join(wanted)}, but {found} is installed"
    if "cannot open shared object file" in cause:
        return f"CANN was not found ({cause}). Install it, and source its set_env.sh"
    return cause


try:
    import torch  # noqa: F401
except RuntimeError as error:
    if "torch_npu" not in str(error):
        raise
    raise ImportError(
        f"torch_npu cannot start: {_advice(str(error.__cause__ or error))}. "
        "To work without an NPU, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
    ) from None
