"""What the routing kernels share. A tile holds whole rows of logits: a token a row, an expert a column."""

import triton
import triton.language as tl

from moe_kernels.backends.triton.launch import power_of_two

_TILE = 1024  # logits that a program of four warps holds at a time


def tile_shape(columns: int) -> tuple[int, int]:
    """The rows and columns of a tile."""
    width = power_of_two(columns)
    return max(min(_TILE // width, 128), 1), width


@triton.jit
def load_logits(
    logits: tl.tensor, row: tl.tensor, expert: tl.tensor, live: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """Zeros in the rows that are not live, and -inf past the last expert."""
    values = tl.load(logits + row * E + expert, live & (expert < E), 0.0)
    return tl.where(expert < E, values, float("-inf"))


@triton.jit
def softmax(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's probabilities and logsumexp."""
    peak = tl.max(values, 1)[:, None]
    powers = tl.exp(values - peak)
    total = tl.sum(powers, 1)[:, None]
    return powers / total, peak + tl.log(total)


@triton.jit
def log_scores(values: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """The scores' logarithms, up to a constant for each row. Normalising is a softmax of these."""
    if SIGMOID:
        values = tl.minimum(values, 0.0) - tl.log(1 + tl.exp(-tl.abs(values)))
    return values


@triton.jit
def weigh(
    picked: tl.tensor, routed: tl.tensor, log_sum: tl.tensor, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """The weights of the slots whose logits are `picked`, and 0 for those that are not `routed`."""
    logs = tl.where(routed, log_scores(picked, SIGMOID), -3.4e38)
    weights = softmax(logs)[0] if NORMALIZE else tl.exp(logs if SIGMOID else logs - log_sum)
    return tl.where(routed, weights, 0.0)


@triton.jit
def balance_factors(counts: tl.tensor, E: tl.constexpr, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What the balance loss gains from each expert's probability, and the tokens, for each row of counts."""
    tokens = tl.maximum(tl.sum(counts, 1)[:, None] / K, 1.0)
    return counts * (E / (tokens * tokens * K)), tokens
