"""A finished tile as it waits in registers: blocks of columns, two 16-bit values to a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_kernels.backends.triton.columns import deinterleave, interleave


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How the tensor cores spread a `64 x columns` product over a consumer's threads."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round a float32 block. Left unpacked, each value would keep a register to itself."""
    even, odd = deinterleave(x)
    code: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpack(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The block in `dtype`."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1
    )
    block = interleave(even, odd).to(dtype, bitcast=True)
    return gl.convert_layout(block, product_layout(block.shape[1]), assert_trivial=True)
