"""The step over packed weights gives what the step over their decoded values gives."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from benchmarks.packed_step import draw_weights, make_step
from benchmarks.shapes import SHAPES
from moe_kernels import ClampedSwiGLU, expert_ffn, use_backend
from moe_kernels.backends import requested_backend
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.projection import LowRank, Projection
from moe_kernels.quant import formats
from moe_kernels.quant.formats import FORMATS
from moe_kernels.quant.packed import from_parts, operand, pack
from tests.oracle import assert_close

GPT_OSS = resolve_activation(ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0), interleaved=True)


@pytest.fixture(params=["fused", "pieces"])
def path(request, backend, monkeypatch):
    """Decode inside the matmul, or two experts at a time before it."""
    if request.param == "pieces":
        monkeypatch.setattr(formats, "pieces", lambda stack: formats.batches(stack.shape[0], 1, 2))
        if backend in ("triton", "hopper"):
            monkeypatch.setattr("moe_kernels.backends.triton.quant.matmuls.FUSED_ROWS", 0)
    return request.param


def compare(
    device, format, hidden, width, tokens, dtype=torch.bfloat16, full=False, call="routed", **options
):
    """Three experts, of which the second is idle. `full` adds biases and adapters."""

    def draw(*shape):
        return (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype).requires_grad_()

    shapes = (2 * width, hidden), (hidden, width)
    weights = [pack(draw(3, *shape), format) for shape in shapes]
    terms = [(draw(3, n), LowRank(draw(3, 3, k), draw(3, n, 3))) if full else () for n, k in shapes]
    x, d_out = draw(tokens, hidden), draw(tokens, hidden)
    if call == "routed":
        routing = torch.tensor([[0, 2], [2, -1]], device=device)[torch.arange(tokens) % 2], draw(tokens, 2)
    else:
        routing = torch.tensor([3, 3, tokens - 2], device=device), draw(tokens)
    leaves = [x, routing[1], *(leaf for term in terms if term for leaf in (term[0], *term[1]))]
    options.setdefault("activation", resolve_activation("swiglu"))

    def step(weights):
        experts = Experts(*(Projection(w, *t) for w, t in zip(weights, terms, strict=True)), **options)
        out = getattr(experts, call)(x * hidden**0.5, *routing)
        return out, *torch.autograd.grad(out, leaves, d_out)

    results, decoded = step(weights), [w.dequantize() for w in weights]
    with use_backend("triton") if fuses_on_hopper(weights[1], tokens) else nullcontext():
        for got, want in zip(results, step(decoded), strict=True):
            assert_close(got, want, 1e-3)


def fuses_on_hopper(down, tokens):
    """The fused matmul rounds as the portable kernels do, and they keep more bits of the gate's gradient."""
    if not down.is_cuda or requested_backend() == "reference":
        return False
    from moe_kernels.backends.triton.quant import decoders, matmuls

    return tokens <= matmuls.FUSED_ROWS and decoders.decoder_of(operand(down)) is not None


# The interpreter is slow on 4-bit codes. Each format's own arithmetic is in the test of any bytes.
@pytest.mark.parametrize("format", FORMATS if torch.cuda.is_available() else ["fp8"])
def test_formats(device, path, format):
    compare(device, format, *((352, 160, 250) if device.type == "cuda" else (96, 32, 6)))


def test_adapters_biases_and_interleaved_rows_over_more_than_a_tile(device, path):
    compare(device, "mxfp4", 32, 96, 134, torch.float16, full=True, activation=GPT_OSS)


@pytest.mark.parametrize("rows", [128, 129, 160, 161])
def test_a_few_rows_past_a_tile(device, backend, rows):
    compare(device, "fp8", 32, 32, rows + 5, call="sorted")


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_card_gives_the_decoded_values_every_time(format):
    shape = replace(SHAPES["qwen3-30b"], tokens=2048)
    weights = [pack(weight, format) for weight in draw_weights(shape)]
    step, twin = (make_step(shape, stacks, 16) for stacks in (weights, [w.dequantize() for w in weights]))
    with use_backend("triton"):
        first = step()
        for got, want in zip(first, twin(), strict=True):
            assert_close(got, want, 5e-4)
        assert all(all(map(torch.equal, step(), first)) for _ in range(10))


def test_sorted_rows_leave_zeros_past_the_last_group(device, path):
    compare(device, "nf4", 32, 32, 9, call="sorted")


@pytest.mark.parametrize(("format", "dtype"), [("nf4", torch.bfloat16), ("int4", torch.float32)])
def test_widths_off_the_block_size(device, backend, format, dtype):
    compare(device, format, 40, 32, 5, dtype)


@pytest.mark.parametrize("options", [{"low_memory": True}, {"activation": lambda pre: pre[:, ::2].sin()}])
def test_low_memory_and_unfused_gates(device, options):
    compare(device, "nvfp4", 32, 32, 20, full=True, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_the_kernels_decode_any_bytes_as_plain_pytorch_does(device, format, dtype):
    pytest.importorskip("triton")
    from moe_kernels.backends.triton.gemm.scheduler import make_table
    from moe_kernels.backends.triton.quant.pieces import decode_into

    rows, columns = (300, 544) if device.type == "cuda" else (13, 160)
    for variant in FORMATS[format].variants(rows, columns):
        parts = [
            torch.randint(256, (1, *part.shape), dtype=part.dtype)
            if part.dtype == torch.uint8
            else torch.randn(1, *part.shape).to(part.dtype)
            for part in variant
        ]
        weight = from_parts(parts, format, rows, columns, dtype)
        got = torch.empty(weight.shape, dtype=dtype, device=device)
        decode_into(got, operand(weight.to(device)), 0, make_table(torch.tensor([1], device=device), 1))
        torch.testing.assert_close(got.cpu(), weight.dequantize(), rtol=0, atol=0, equal_nan=True)


def test_nothing_dense_is_kept_and_autocast_decodes_to_its_dtype(device):
    gate_up, down = (pack(torch.randn(4, n, k, device=device), "nf4") for n, k in ((256, 64), (64, 128)))
    x, ids = torch.randn(2, 64, device=device, requires_grad=True), torch.tensor([[0], [3]], device=device)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast(device.type, torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = expert_ffn(x, gate_up, down, ids, torch.ones(2, 1, device=device))
        want = expert_ffn(x, gate_up.dequantize(), down, ids, torch.ones(2, 1, device=device))
    assert out.dtype == torch.bfloat16 and torch.equal(out, want)
    assert sum(kept.values()) < gate_up.nbytes + down.nbytes + 4096
