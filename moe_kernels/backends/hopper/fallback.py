"""What the Gluon kernel cannot take, or this Triton cannot compile, goes to the portable kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import triton
from triton.errors import TritonError

from moe_kernels.backends import warn_once
from moe_kernels.backends.triton import matmuls as portable

_uncompilable = False


class UnfitError(Exception):
    """The kernel cannot take these operands. With no message, it would be no faster anyway."""


def compile_failure() -> str:
    """The reason to give when Gluon has changed under the kernel."""
    return f"the hopper kernels do not compile under Triton {triton.__version__}"


def _is_compile_error(error: Exception) -> bool:
    # Triton's front end has its own errors, but a failed pass raises a plain one.
    return isinstance(error, TritonError) or (type(error) is RuntimeError and "CUDA" not in str(error))


def or_portable(matmul: Callable[..., Any]) -> Callable[..., Any]:
    """Back `matmul` with the portable one of the same name."""

    @wraps(matmul)
    def run(*arguments: Any) -> Any:
        global _uncompilable
        try:
            if not _uncompilable:
                return matmul(*arguments)
        except UnfitError as error:
            if error.args:
                warn_once(f"using the slower triton back end for some matmuls: {error}")
        except Exception as error:
            if not _is_compile_error(error):
                raise
            _uncompilable = True
            warn_once(f"using the slower triton back end: {compile_failure()} ({str(error)[-200:]})")
        return getattr(portable, matmul.__name__)(*arguments)

    return run
