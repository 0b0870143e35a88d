"""The router losses, unweighted. Masked tokens arrive as zeros, and a batch without tokens gives 0."""

import math

import torch
from torch import Tensor


def balance(prob_sums: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
    """The Switch Transformer's loss, `E * sum(f * P)`, which is 1 for an even load.

    f is an expert's share of the slots, and P its mean probability. Leading axes are kept.

    Args:
        prob_sums: `[..., E]`, the probabilities summed over the tokens.
        counts: `[..., E]`, the slots that chose each expert.
        tokens: `[...]`, how many tokens `prob_sums` covers.
    """
    return (prob_sums * counts).sum(-1) * counts.shape[-1] / (counts.sum(-1) * tokens).clamp(min=1)


def sequence_balance(probs: Tensor, slots: Tensor, real: Tensor | None, shape: torch.Size) -> Tensor:
    """DeepSeek-V3's: the mean of `balance` over the sequences that have tokens.

    Args:
        probs, slots: `[T, E]`, for each token.
        real: `[T, 1]`, the tokens that are not padding.
        shape: the axes of T, of which the last runs along a sequence.
    """
    sizes = math.prod(shape[:-1]), math.prod(shape[-1:])
    real = slots.new_ones(slots.shape[0], 1) if real is None else real
    prob_sums, counts, lengths = (t.unflatten(0, sizes).sum(1) for t in (probs, slots, real))
    return balance(prob_sums, counts, lengths[:, 0]).sum() / (lengths > 0).sum().clamp(min=1)


def z_loss(log_sums: Tensor, tokens: Tensor) -> Tensor:
    """ST-MoE's: the mean square of each token's `logsumexp(logits)`."""
    return log_sums.square().sum() / tokens.clamp(min=1)
