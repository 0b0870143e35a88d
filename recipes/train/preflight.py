"""What would make a run fail later is found before it allocates or writes anything."""

from importlib.util import find_spec

from moe_kernels.backends import AUTOMATIC, unsupported_reason
from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.sizes import Sizes, in_units
from moe_kernels.recipes.train.hardware import memory_bytes
from moe_kernels.recipes.train.ranks import Ranks
from moe_kernels.recipes.train.trainer import matmul_dtype


def check_run(recipe: Recipe, sizes: Sizes, ranks: Ranks) -> None:
    """The recipe can run on these ranks."""
    train, device = recipe.train, ranks.device
    ranks.expert_degree(train.expert_parallel, recipe.moe.num_experts)
    if train.batch_size < (parts := ranks.size * train.accumulation):
        raise InputError(
            f"train.batch_size must be at least {parts}, one sequence for each of train.accumulation = "
            f"{train.accumulation} micro-batches on {ranks.size} rank(s), got {train.batch_size}"
        )
    dtype = matmul_dtype(train, device)
    if train.backend != AUTOMATIC and (reason := unsupported_reason(train.backend, device, dtype)):
        raise InputError(f"train.backend = {train.backend!r} cannot run on {device}: {reason}")
    if recipe.log.tensorboard and find_spec("tensorboard") is None:
        raise InputError("log.tensorboard needs an extra: pip install 'moe-training-kernels[tensorboard]'")
    if (needed := sizes.state_bytes / ranks.size) > (present := memory_bytes(device)):
        raise InputError(
            f"the weights, gradients and AdamW's state take {in_units(needed)} a rank, and {device} has "
            f"{in_units(present)}: pass --scale gpu or --scale cpu, or start more ranks with torchrun"
        )
