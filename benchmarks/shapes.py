"""The layer sizes that are measured: named ones, and the user's own."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_kernels import ClampedSwiGLU

DTYPES = ("bfloat16", "float16", "float32")
GPT_OSS_ACTIVATION = ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0)


@dataclass(frozen=True)
class Shape:
    """One expert layer and its input."""

    tokens: int
    hidden: int
    ffn: int
    experts: int
    top_k: int
    skew: float = 0.0  # spread of a per-expert router bias; 0 is balanced routing
    dtype: str = "bfloat16"
    bias: bool = False
    clamped: bool = False  # gpt-oss's activation in place of SwiGLU
    backward: bool = True  # false is a forward pass under no_grad
    autocast: bool = False  # the parameters are float32, and the step runs under autocast
    rank: int = 16  # of the adapters, in the suite that has them

    def __post_init__(self) -> None:
        for name in ("tokens", "hidden", "ffn", "experts", "top_k", "rank"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if self.top_k > self.experts:
            raise ValueError(f"top_k must be at most experts = {self.experts}, got {self.top_k}")
        if not math.isfinite(self.skew):
            raise ValueError(f"skew must be finite, got {self.skew}")
        if self.autocast and self.dtype == "float32":
            raise ValueError("autocast needs a dtype of bfloat16 or float16")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {self.dtype!r}")

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.torch_dtype

    @property
    def activation(self) -> str | ClampedSwiGLU:
        return GPT_OSS_ACTIVATION if self.clamped else "swiglu"

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def flops(self) -> int:
        """Of the experts' matmuls in one step."""
        return (18 if self.backward else 6) * self.rows * self.hidden * self.ffn

    def shrunk(self, factor: int) -> Self:
        """With tokens and widths divided by about `factor`. They stay multiples of 8, as the peers need."""
        sizes = {"tokens": self.tokens, "hidden": self.hidden, "ffn": self.ffn}
        smaller: dict[str, Any] = {key: min(n, 8 * math.ceil(n / factor / 8)) for key, n in sizes.items()}
        return dataclasses.replace(self, **smaller)


CORE_SHAPES = {
    "fine-grained": Shape(24576, 1536, 256, 128, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "qwen3-30b": Shape(16384, 2048, 768, 128, 8),
    "qwen3-30b-skewed": Shape(16384, 2048, 768, 128, 8, skew=0.6),
    "qwen3-30b-short": Shape(2048, 2048, 768, 128, 8),
    "deepseek-v3-shard": Shape(8192, 7168, 2048, 32, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
}
SHAPES = CORE_SHAPES | {
    "gpt-oss": Shape(16384, 2880, 2880, 32, 4, bias=True, clamped=True),
    "512-experts": Shape(16384, 2048, 512, 512, 10),
    "qwen3-30b-fp16": Shape(16384, 2048, 768, 128, 8, dtype="float16"),
    "qwen3-30b-decode": Shape(16, 2048, 768, 128, 8, backward=False),
}
FIELDS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Shape)}


def parse_shape(text: str, shrink: int = 1) -> Shape:
    """Read `olmoe`, `olmoe,tokens=4096` or `tokens=512,hidden=64,ffn=32,experts=8,top_k=2`.

    Only the sizes that come from a name are shrunk.
    """
    parts = [part.strip() for part in text.split(",")]
    settings = {}
    if "=" not in parts[0]:
        if parts[0] not in SHAPES:
            raise ValueError(f"a shape's name must be one of {', '.join(SHAPES)}, got {parts[0]!r}")
        settings = dataclasses.asdict(SHAPES[parts.pop(0)].shrunk(shrink))
    settings |= dict(map(_parse_setting, parts))
    if missing := [key for key in FIELDS if key not in settings and not hasattr(Shape, key)]:
        raise ValueError(f"the shape {text!r} lacks {', '.join(missing)}")
    return Shape(**settings)


def _parse_setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if key not in FIELDS:
        raise ValueError(f"a shape's keys are {', '.join(FIELDS)}, got {key!r}")
    kind = FIELDS[key]
    try:
        return key, {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        raise ValueError(f"{key} must be of type {kind.__name__}, got {value!r}") from None
