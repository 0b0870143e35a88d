"""The router losses, unweighted. Masked tokens arrive as zeros, and a batch without tokens gives 0."""

from torch import Tensor


def balance_loss(prob_sums: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
    """The Switch Transformer's loss, `E * sum(f * P)`, which is 1 for an even load.

    f is an expert's share of the slots, and P its mean probability. Leading axes are kept.

    Args:
        prob_sums: `[..., E]`, the probabilities summed over the tokens.
        counts: `[..., E]`, the slots that chose each expert.
        tokens: `[...]`, how many tokens `prob_sums` covers.
    """
    return (prob_sums * counts).sum(-1) * counts.shape[-1] / (counts.sum(-1) * tokens).clamp(min=1)


def z_loss(log_sums: Tensor, tokens: Tensor) -> Tensor:
    """ST-MoE's loss: the mean square of each token's `logsumexp(logits)`."""
    return log_sums.square().sum() / tokens.clamp(min=1)
