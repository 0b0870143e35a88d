"""transformers models on our experts."""

from moe_kernels.modules.integrations.transformers.experts import register
from moe_kernels.modules.integrations.transformers.loading import load_packed, load_sharded

__all__ = ["load_packed", "load_sharded", "register"]
