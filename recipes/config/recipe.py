"""Every key of a recipe. Files rely on these names and defaults, so keys may be added but never changed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_kernels.backends import AUTOMATIC, NAMES
from moe_kernels.experts.activations import ACTIVATIONS
from moe_kernels.modules.routing.scores import SCORES
from moe_kernels.recipes.errors import InputError, nearest_divisor


def key(
    default: Any, meaning: str, least: float = 0, most: float = math.inf, choices: Sequence[str] = ()
) -> Any:
    """A key whose values have the type of `default`, and lie from `least` to `most` or among `choices`."""
    return field(
        default=default, metadata={"meaning": meaning, "least": least, "most": most, "choices": choices}
    )


@dataclass(frozen=True, kw_only=True)
class AboutConfig:
    summary: str = key("", "one line about the recipe")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int = key(256, "how many different tokens there are; text needs 256", least=1)
    hidden_size: int = key(128, "the width of a token", least=1)
    layers: int = key(2, "decoder blocks", least=1)
    heads: int = key(4, "attention heads", least=1)
    kv_heads: int = key(0, "key and value heads; 0 for as many as there are heads")
    head_size: int = key(32, "the width of a head", least=2)
    rope_base: float = key(10000.0, "the base of the rotary positions", least=1)
    dense_layers: int = key(0, "leading blocks that have no experts")
    moe_every: int = key(1, "after those, every so many blocks has experts", least=1)
    dense_ffn_size: int = key(512, "the feed-forward width of a block without experts", least=1)

    def __post_init__(self) -> None:
        if self.head_size % 2:
            raise InputError(
                f"model.head_size must be even, got {self.head_size}; the nearest is {self.head_size + 1}"
            )
        if self.kv_heads and self.heads % self.kv_heads:
            raise InputError(
                f"model.kv_heads must divide model.heads = {self.heads}, got {self.kv_heads}; "
                f"the nearest is {nearest_divisor(self.heads, self.kv_heads)}"
            )
        if not self.moe_blocks:
            raise InputError(
                f"no block has experts: model.layers must be at least model.dense_layers + model.moe_every = "
                f"{self.dense_layers + self.moe_every}, got {self.layers}"
            )

    @property
    def moe_blocks(self) -> range:
        """The numbers of the blocks with experts."""
        return range(self.dense_layers + self.moe_every - 1, self.layers, self.moe_every)


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    num_experts: int = key(8, "routed experts in a block", least=1)
    top_k: int = key(2, "experts for each token", least=1)
    ffn_size: int = key(128, "the width of an expert", least=1)
    shared_ffn_size: int = key(0, "the width of the shared expert; 0 for none")
    bias: bool = key(False, "give the experts biases")
    activation: str = key("swiglu", "of every feed-forward network", choices=(*ACTIVATIONS, "clamped_swiglu"))
    swiglu_limit: float = key(7.0, "where clamped_swiglu clamps", least=1e-6)
    swiglu_alpha: float = key(1.702, "the slope of clamped_swiglu's sigmoid")
    swiglu_up_offset: float = key(1.0, "what clamped_swiglu adds to the up projection", least=-math.inf)


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """Arguments of `TopKRouter`, under the same names."""

    score: str = key("softmax", "what turns logits into scores", choices=tuple(SCORES))
    normalize: bool = key(True, "make each token's weights sum to 1")
    scale: float = key(1.0, "a factor for all weights", least=1e-6)
    num_groups: int = key(1, "groups of experts", least=1)
    top_groups: int = key(1, "groups that a token may choose from", least=1)
    bias: bool = key(False, "learn a bias for the logits")
    jitter: float = key(0.0, "relative noise on the router's input", most=0.999)
    capacity_factor: float = key(
        0.0, "drop an expert's tokens beyond this multiple of the even load; 0 drops none"
    )
    balance_loss: float = key(0.01, "weight of the balance loss over a micro-batch")
    sequence_balance_loss: float = key(0.0, "weight of the balance loss over each sequence")
    global_balance_loss: float = key(0.0, "weight of the balance loss over the whole batch of all ranks")
    z_loss: float = key(0.0, "weight of the router z-loss")
    bias_step: float = key(0.0, "step of the loss-free selection bias")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    paths: tuple[str, ...] = key((), "text, JSONL, .npy or .bin files, or folders of them")
    builtin: str = key(
        "docs", "without paths: Python's own documentation or library", choices=("docs", "stdlib")
    )
    text_key: str = key("text", "the key of the text in a JSONL record")
    token_dtype: str = key(
        "",
        "the type of the tokens in a .bin file",
        choices=("", "uint8", "uint16", "uint32", "int32", "int64"),
    )
    held_out: float = key(0.05, "the share at the end that is never trained on", most=0.5)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = key(1000, "optimizer steps", least=1)
    batch_size: int = key(16, "sequences a step, over all ranks and micro-batches", least=1)
    seq_len: int = key(64, "tokens a sequence", least=1)
    accumulation: int = key(1, "micro-batches that each rank splits its share of a step into", least=1)
    learning_rate: float = key(1e-3, "AdamW's learning rate after the warm-up")
    warmup_steps: int = key(20, "steps of linear warm-up")
    decay: str = key("cosine", "the learning rate's course after that", choices=("cosine", "linear", "none"))
    final_rate_share: float = key(0.1, "the share of the learning rate that the decay ends at", most=1)
    beta1: float = key(0.9, "AdamW's first decay rate", most=0.999999)
    beta2: float = key(0.95, "AdamW's second decay rate", most=0.999999)
    weight_decay: float = key(0.1, "on matrices, and not on norms or biases")
    max_grad_norm: float = key(1.0, "clip the gradient's norm to this; 0 for no clipping")
    seed: int = key(0, "of the weights, the data order and any noise", most=2**32 - 1)
    dtype: str = key(
        "auto", "of the matmuls; auto is bfloat16 except on a CPU", choices=("auto", "bfloat16", "float32")
    )
    device: str = key("auto", "auto is the best device present", choices=("auto", "cpu"))
    backend: str = key(AUTOMATIC, "the kernels' back end", choices=(AUTOMATIC, *NAMES))
    compile: bool = key(False, "run each block through torch.compile")
    deterministic: bool = key(True, "use only those of torch's kernels that give the same bits every time")
    expert_parallel: int = key(0, "ranks that the experts are spread over; 0 for as many as divide them")
    checkpoint_every: int = key(500, "steps between checkpoints; 0 to save only at the end")
    keep_checkpoints: int = key(2, "how many of the newest checkpoints stay", least=1)


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    eval_every: int = key(100, "steps between held-out losses; 0 for only one, at the end")
    eval_batches: int = key(8, "batches that a held-out loss is taken over", least=1)
    sample_length: int = key(240, "tokens to generate at the end")
    peak_tflops: float = key(0.0, "one device's peak, for the model FLOP use; 0 to look it up or measure it")
    tensorboard: bool = key(False, "write TensorBoard events too")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The sections of a recipe file."""

    about: AboutConfig
    model: ModelConfig
    moe: MoEConfig
    router: RouterConfig
    data: DataConfig
    train: TrainConfig
    log: LogConfig
