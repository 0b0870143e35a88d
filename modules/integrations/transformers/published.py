"""A model's tensors as its family's published checkpoints name and split them."""

import copy
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion


def published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo what transformers converts on loading. A tensor that is only renamed stays the same object."""
    model = copy.copy(model)
    model._weight_conversions = None  # the family's own, and not those of the file that it was loaded from
    return revert_weight_conversion(model, tensors)
