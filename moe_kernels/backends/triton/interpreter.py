"""Faults of Triton's interpreter that the kernels run into. Nothing here runs on a GPU."""

from typing import Any

import triton


def mend_interpreter() -> None:
    """Patch the releases that need it."""
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        _mend_loop_bounds(interpreter)
    elif triton.__version__.startswith("3.9."):
        _mend_scalar_masks(interpreter)


def _mend_loop_bounds(interpreter: Any) -> None:
    """It reads a loop's bound with `int(array)`, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _mend_scalar_masks(interpreter: Any) -> None:
    """It broadcasts a comparison of scalars in its operands' type, which its own loads refuse as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_bool(builder: Any, shape: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, triton.language.int1)
        return splat(builder, shape, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_bool
