"""A finished tile as it waits in registers: blocks of columns, two 16-bit values to a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_kernels.backends.triton.gemm.columns import blocks, deinterleave, interleave


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How the tensor cores spread a `64 x columns` product over a consumer's threads."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round a float32 block. Left unpacked, each value would keep a register to itself."""
    even, odd = deinterleave(x)
    code: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def hold(product: gl.tensor, dtype: gl.constexpr, FORM: gl.constexpr) -> gl.tuple:
    """The product as packed blocks, in the order in which the epilogue takes them."""
    COUNT: gl.constexpr = product.shape[1] // FORM.block_columns
    parts = blocks(product, COUNT)
    held = ()
    for i in gl.static_range(COUNT):
        held += (_pack(parts[i // 2 + i % 2 * (COUNT // 2) if FORM.paired else i], dtype),)  # type: ignore
    return held


@gluon.jit
def drop(held: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """Move the later blocks up. Registers cannot be indexed at run time, so a piece takes the first."""
    return held[COUNT:] + held[len(held) - COUNT :]


@gluon.jit
def unpack(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The block in `dtype`."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1
    )
    block = interleave(even, odd).to(dtype, bitcast=True)
    return gl.convert_layout(block, product_layout(block.shape[1]), assert_trivial=True)
