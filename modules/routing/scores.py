"""The functions that turn a router's logits into scores."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Score(NamedTuple):
    """The scores, and their logarithms up to a constant for each token.

    Normalising is a softmax of the logarithms, which stays right where the scores themselves underflow.
    """

    value: Callable[[Tensor], Tensor]
    log: Callable[[Tensor], Tensor]


def _softplus(logits: Tensor) -> Tensor:
    """Never 0, where the root and the logarithm have no derivative."""
    return F.softplus(logits.clamp(min=-80))


SCORES = {
    "softmax": Score(lambda x: x.softmax(-1), lambda x: x),
    "sigmoid": Score(torch.sigmoid, F.logsigmoid),
    "sqrt_softplus": Score(lambda x: _softplus(x).sqrt(), lambda x: _softplus(x).log() / 2),
}
