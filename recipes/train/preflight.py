"""What would make a run fail later is found before it allocates or writes anything."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import torch

from moe_kernels.backends import AUTOMATIC, unsupported_reason
from moe_kernels.recipes.config.recipe import Recipe, TrainConfig
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.sizes import Sizes, in_units
from moe_kernels.recipes.train.hardware import memory_bytes
from moe_kernels.recipes.train.ranks import Ranks
from moe_kernels.recipes.train.trainer import matmul_dtype

_SMALLER_BATCH = "raise train.accumulation, set train.activation_checkpointing, or lower train.batch_size"
_SURE_SHARE = 0.8  # of the activations' estimate, which must not refuse a batch that fits
_HOST = torch.device("cpu")


def check_run(recipe: Recipe, sizes: Sizes, ranks: Ranks) -> None:
    """The recipe can run on these ranks."""
    train, device = recipe.train, ranks.device
    ranks.expert_degree(train.expert_parallel, recipe.moe.num_experts)
    if train.batch_size < (parts := ranks.size * train.accumulation):
        raise InputError(
            f"train.batch_size must be at least {parts}, one sequence for each of train.accumulation = "
            f"{train.accumulation} micro-batches on {ranks.size} rank(s), got {train.batch_size}"
        )
    check_backend(train, device)
    if recipe.log.tensorboard and find_spec("tensorboard") is None:
        raise InputError("log.tensorboard needs an extra: pip install 'moe-training-kernels[tensorboard]'")
    if (needed := sizes.state_bytes / ranks.size) > (present := memory_bytes(device)):
        raise InputError(
            f"the weights, gradients and moments take {in_units(needed)} a rank, and {device} has "
            f"{in_units(present)}: pass --scale gpu or --scale cpu, or start more ranks with torchrun"
        )
    sequences = -(-train.batch_size // parts)
    batch = sequences * train.seq_len * sizes.activation_bytes
    if needed + batch * _SURE_SHARE > present or 16 * train.batch_size * train.seq_len > memory_bytes(_HOST):
        raise InputError(
            f"a batch of {train.batch_size:,} sequences of {train.seq_len:,} tokens takes about "
            f"{in_units(batch)} a rank, and {device} has {in_units(present)}: {_SMALLER_BATCH}"
        )


def check_backend(train: TrainConfig, device: torch.device) -> None:
    """The back end that the recipe names can run on `device`."""
    if train.backend != AUTOMATIC and (
        reason := unsupported_reason(train.backend, device, matmul_dtype(train, device))
    ):
        raise InputError(f"train.backend = {train.backend!r} cannot run on {device}: {reason}")


def check_room(folder: Path, sizes: Sizes, ranks: Ranks) -> None:
    """A checkpoint can be written to `folder`, so that no training is done in vain."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    needed = sizes.checkpoint_bytes
    if (disk := shutil.disk_usage(existing)).total > 0 and disk.free < needed:  # some mounts report no size
        raise InputError(
            f"a checkpoint takes {in_units(needed)}, and {folder} has {in_units(disk.free)} free"
        )
    if os.name == "posix":
        import resource

        if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < needed / ranks.size:
            raise InputError(
                f"a checkpoint has files of {in_units(needed / ranks.size)}, and the limit on a file's size "
                f"is {in_units(limit)}: raise it with ulimit -f"
            )
