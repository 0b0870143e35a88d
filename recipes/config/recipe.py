"""Every key of a recipe. Files rely on these names and defaults: changing one takes a new format."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from moe_kernels.backends import AUTOMATIC, NAMES
from moe_kernels.experts.activations import ACTIVATIONS
from moe_kernels.modules.routing.scores import SCORES
from moe_kernels.recipes.errors import nearest_divisor

BYTE_VALUES = 256

# The upper limits keep every tensor's size within 64 bits, and the dry run within seconds.
Size = Annotated[int, Field(ge=1, le=2**20)]
SizeOrZero = Annotated[int, Field(ge=0, le=2**20)]
Few = Annotated[int, Field(ge=1, le=1024)]
FewOrZero = Annotated[int, Field(ge=0, le=1024)]
Steps = Annotated[int, Field(ge=0, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[NonNegativeFloat, Field(le=1e30)]  # finite in float32
Paths = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(strict=False)]


def key(default: Any, meaning: str, **limits: Any) -> Any:
    """A key, with its line in `--help`."""
    return Field(default, description=meaning, **limits)


class Section(BaseModel):
    """A table of a recipe file."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class AboutConfig(Section):
    summary: str = key("", "one line about the recipe")


class ModelConfig(Section):
    vocab_size: int = key(BYTE_VALUES, "different tokens; follows from data.tokenizer", ge=1, le=2**31)
    hidden_size: Size = key(128, "the width of a token")
    layers: Few = key(2, "decoder blocks")
    heads: Few = key(4, "attention heads")
    kv_heads: FewOrZero = key(0, "key and value heads; 0 for as many as there are heads")
    head_size: Size = key(32, "the width of a head", multiple_of=2)
    rope_base: float = key(10000.0, "the base of the rotary positions", ge=1)
    dense_layers: FewOrZero = key(0, "leading blocks that have no experts")
    moe_every: Few = key(1, "after those, every so many blocks has experts")
    dense_ffn_size: Size = key(512, "the feed-forward width of a block without experts")
    dense: bool = key(False, "the baseline: each MoE layer becomes one network of its active width")
    init_std: Factor = key(0.0, "draw every matrix with this deviation; 0 for each module's own rule")

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads must divide model.heads = {self.heads}, got {self.kv_heads}; "
                f"the nearest is {nearest_divisor(self.heads, self.kv_heads)}"
            )
        if not self.moe_blocks:
            raise ValueError(
                f"no block has experts: model.layers must be at least model.dense_layers + model.moe_every = "
                f"{self.dense_layers + self.moe_every}, got {self.layers}. For a baseline, set model.dense"
            )
        return self

    @property
    def moe_blocks(self) -> range:
        """The numbers of the blocks with experts, or with their dense stand-in."""
        return range(self.dense_layers + self.moe_every - 1, self.layers, self.moe_every)


class MoEConfig(Section):
    """Arguments of `MoELayer`."""

    num_experts: int = key(8, "routed experts in a block", ge=1, le=2**16)
    top_k: Size = key(2, "experts for each token")
    ffn_size: Size = key(128, "the width of an expert")
    shared_ffn_size: SizeOrZero = key(0, "the width of the shared expert; 0 for none")
    shared_gate: bool = key(False, "scale the shared expert by a learnt gate")
    bias: bool = key(False, "give the experts biases")
    activation: Literal[*ACTIVATIONS, "clamped_swiglu"] = key("swiglu", "of every feed-forward network")  # type: ignore[valid-type]
    swiglu_limit: PositiveFloat = key(7.0, "where clamped_swiglu clamps")
    swiglu_alpha: Factor = key(1.702, "the slope of clamped_swiglu's sigmoid")
    swiglu_up_offset: float = key(1.0, "what clamped_swiglu adds to the up projection")
    precision: Literal["none", "fp8"] = key("none", "of the routed experts' matmuls; none is train.dtype")
    low_memory: bool = key(False, "run the experts in slices, and recompute them in backward")


class RouterConfig(Section):
    """Arguments of `TopKRouter`, under the same names, and `layer_losses`."""

    score: Literal[*SCORES] = key("softmax", "what turns logits into scores")  # type: ignore[valid-type]
    normalize: bool = key(True, "make each token's weights sum to 1")
    straight_through: bool = key(True, "let the router learn from a single weight that is normalised to 1")
    scale: Factor = key(1.0, "a factor for all weights", gt=0)
    num_groups: Size = key(1, "groups of experts")
    top_groups: Size = key(1, "groups that a token may choose from")
    group_top_k: Size = key(2, "a group counts as the sum of this many of its highest scores")
    bias: bool = key(False, "learn a bias for the logits")
    jitter: BelowOne = key(0.0, "relative noise on the router's input")
    selection: Literal["top_k", "sinkhorn", "expert_choice"] = key("top_k", "how experts are chosen")
    round_to: SizeOrZero = key(0, "round each expert's rows to a multiple of this; 0 for no rounding")
    max_slots: SizeOrZero = key(0, "the most experts a token with expert choice or rounding; 0 for the usual")
    capacity_factor: Factor = key(0.0, "drop tokens beyond this multiple of the even load; 0 drops none")
    drop: Literal["position", "weight"] = key("position", "what decides which tokens a full expert keeps")
    balance_loss: Factor = key(0.01, "weight of the balance loss over a micro-batch")
    sequence_balance_loss: Factor = key(0.0, "weight of the balance loss over each sequence")
    global_balance_loss: Factor = key(0.0, "weight of the balance loss over the whole batch of all ranks")
    z_loss: Factor = key(0.0, "weight of the router z-loss")
    layer_losses: Literal["sum", "mean"] = key("sum", "how those losses combine over the MoE layers")
    bias_step: Factor = key(0.0, "step of the loss-free selection bias")
    bias_rule: Literal["sign", "quantile"] = key("sign", "how that bias moves")


class DataConfig(Section):
    paths: Paths = key((), "files or folders to train on")
    held_out_paths: Paths = key((), "files or folders for the held-out loss")
    held_out: float = key(0.05, "without held-out files, the share held out at the end", ge=0, le=0.5)
    builtin: Literal["docs", "stdlib"] = key("docs", "without paths: Python's own documentation or library")
    tokenizer: str = key("", "a Hugging Face tokenizer or its folder; without one, text is read as bytes")
    text_key: str = key("text", "the column or key of a record's text")
    token_dtype: Literal["", "uint8", "uint16", "uint32", "int32", "int64"] = key(
        "", "the type of the tokens in a .bin file without a header"
    )
    cache: str = key("", "the folder for tokenised text; by default ~/.cache/moe_kernels")
    as_format_1: bool = key(False, "read as format 1 did: no blank lines, and every file is trained on")


class TrainConfig(Section):
    steps: Steps = key(1000, "optimizer steps", gt=0)
    batch_size: Size = key(16, "sequences a step, over all ranks and micro-batches")
    seq_len: Size = key(64, "tokens a sequence")
    accumulation: Size = key(1, "micro-batches that each rank splits its share of a step into")
    optimizer: Literal["adamw", "muon"] = key("adamw", "muon takes the blocks' matrices, and AdamW the rest")
    learning_rate: Factor = key(1e-3, "after the warm-up")
    warmup_steps: Steps = key(20, "steps of linear warm-up")
    decay: Literal["cosine", "linear", "none"] = key("cosine", "the learning rate's course after that")
    final_rate_share: Share = key(0.1, "the share of the learning rate that the decay ends at")
    beta1: BelowOne = key(0.9, "AdamW's first decay rate")
    beta2: BelowOne = key(0.95, "AdamW's second decay rate")
    muon_momentum: BelowOne = key(0.95, "Muon's decay rate")
    weight_decay: Factor = key(0.1, "on matrices, and not on norms or biases")
    max_grad_norm: Factor = key(1.0, "clip the gradient's norm to this; 0 for no clipping")
    seed: Seed = key(0, "of the weights, the data order and any noise")
    init_from: str = key("", "start from the weights of this run or checkpoint")
    dtype: Literal["auto", "bfloat16", "float32"] = key("auto", "of matmuls; auto: bfloat16 except on a CPU")
    device: Literal["auto", "cpu"] = key("auto", "auto is the best device present")
    backend: Literal[AUTOMATIC, *NAMES] = key(AUTOMATIC, "the kernels' back end")  # type: ignore[valid-type]
    compile: Literal[False, True, "auto"] = key(
        False, "run each block through torch.compile; auto: on one GPU"
    )
    cuda_graph: bool = key(False, "on one NVIDIA GPU, replay each step from a CUDA graph")
    activation_checkpointing: bool = key(False, "keep only each block's input, and recompute it in backward")
    deterministic: bool = key(True, "use only those of torch's kernels that give the same bits every time")
    expert_parallel: SizeOrZero = key(0, "ranks that share the experts; 0 for as many as divide them")
    checkpoint_every: Steps = key(500, "steps between checkpoints; 0 to save only at the end")
    keep_checkpoints: Steps = key(2, "newest checkpoints that stay, beside the last good one", gt=0)


class LogConfig(Section):
    eval_every: Steps = key(100, "steps between held-out losses; 0 for only one, at the end")
    eval_batches: Size = key(8, "batches that a held-out loss is taken over")
    eval_seed: Seed = key(0, "picks those batches")
    sample_length: SizeOrZero = key(240, "tokens to generate")
    temperature: Factor = key(0.7, "of generation; 0 takes the likeliest token")
    peak_tflops: Factor = key(0.0, "one device's peak, for the model FLOP use; 0 to look it up or measure it")
    tensorboard: bool = key(False, "write TensorBoard events too")


class Recipe(Section):
    """The sections of a recipe file."""

    about: AboutConfig = AboutConfig()
    model: ModelConfig = ModelConfig()
    moe: MoEConfig = MoEConfig()
    router: RouterConfig = RouterConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    log: LogConfig = LogConfig()
