"""transformers models on our experts."""

from moe_kernels.modules.integrations.transformers.experts import register

__all__ = ["register"]
