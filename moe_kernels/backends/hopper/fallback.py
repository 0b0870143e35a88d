"""What the Gluon kernel cannot take, or this Triton refuses to compile, goes to the portable kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import triton

from moe_kernels.backends import warn_once
from moe_kernels.backends.triton.launch import CompileError
from moe_kernels.backends.triton.replay import forget_tapes

Matmul = Callable[..., Any]
_uncompilable = False


class UnfitError(Exception):
    """The kernel cannot take these operands. With no message, it would be no faster anyway."""


def compile_failure() -> str:
    """The reason to give when Gluon has changed under the kernel."""
    return f"the hopper kernels do not compile under Triton {triton.__version__}"


def backed_by(portable: Matmul) -> Callable[[Matmul], Matmul]:
    """Decorate a matmul that has the arguments of `portable`. Any other error is the caller's to see."""

    def decorate(matmul: Matmul) -> Matmul:
        @wraps(matmul)
        def run(*arguments: Any) -> Any:
            global _uncompilable
            try:
                if not _uncompilable:
                    return matmul(*arguments)
            except UnfitError as error:
                if error.args:
                    warn_once(f"using the slower triton back end for some matmuls: {error}")
            except CompileError as error:
                _uncompilable = True
                forget_tapes()
                warn_once(f"using the slower triton back end: {compile_failure()} ({str(error)[-200:]})")
            return portable(*arguments)

        return run

    return decorate
