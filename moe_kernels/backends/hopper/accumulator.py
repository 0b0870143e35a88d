"""A finished accumulator as it waits in 64 registers a thread for its epilogue: blocks of columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_kernels.backends.triton.gemm.columns import blocks, deinterleave, interleave


@gluon.constexpr_function
def acc_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How the tensor cores spread a `64 x columns` accumulator over a consumer's threads."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round a float32 block to `dtype`. Left unpacked, a 16-bit value would keep a register to itself."""
    if dtype != gl.float32:
        even, odd = deinterleave(x)
        code: gl.constexpr = (
            "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
        )
        x = gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, True, 1)
    return x


@gluon.jit
def hold(acc: gl.tensor, dtype: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The accumulator as packed blocks, in the order in which the epilogue takes them."""
    COUNT: gl.constexpr = acc.shape[1] // CONFIG.held_n
    parts = blocks(acc, COUNT)
    held = ()
    for i in gl.static_range(COUNT):
        held += (_pack(parts[i // 2 + i % 2 * (COUNT // 2) if CONFIG.paired else i], dtype),)  # type: ignore
    return held


@gluon.jit
def drop(held: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """Move the later blocks up. Registers cannot be indexed at run time, so a subtile takes the first."""
    return held[COUNT:] + held[len(held) - COUNT :]


@gluon.jit
def unpack(held: gl.tuple, INDEX: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """One of the blocks, in `dtype`."""
    x = held[INDEX]
    if dtype != gl.float32:
        even, odd = gl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [x], (gl.int16, gl.int16), True, 1
        )
        x = interleave(even, odd).to(dtype, bitcast=True)
    return gl.convert_layout(x, acc_layout(x.shape[1]), assert_trivial=True)
