"""The model on its devices: whole on one, or with expert parallelism and FSDP2 on several."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from moe_kernels.backends import unsupported_reason
from moe_kernels.modules import MoELayer
from moe_kernels.modules.parallel import expert_parallel
from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.decoder import Block, Decoder
from moe_kernels.recipes.train.ranks import Ranks


def build_model(recipe: Recipe, ranks: Ranks) -> Decoder:
    """Every rank draws each whole block from one seed, so the number of ranks changes no weight."""
    torch.manual_seed(recipe.train.seed)
    with ranks.device:
        model = Decoder(recipe) if ranks.group is None else _sharded(recipe, ranks)
    if _suits_compiler(ranks) if recipe.train.compile == "auto" else recipe.train.compile:
        for block in model.blocks:
            block.compile()
    return model


def _suits_compiler(ranks: Ranks) -> bool:
    """One NVIDIA GPU, on which Triton works."""
    nvidia = ranks.device.type == "cuda" and torch.version.hip is None
    return nvidia and ranks.group is None and not unsupported_reason("triton", ranks.device, torch.bfloat16)


def _sharded(recipe: Recipe, ranks: Ranks) -> Decoder:
    degree = ranks.expert_degree(recipe.train.expert_parallel, recipe.moe.num_experts)
    everyone = init_device_mesh(ranks.device.type, (ranks.size,))
    grid = init_device_mesh(ranks.device.type, (ranks.size // degree, degree), mesh_dim_names=("dp", "ep"))

    def shard(block: Block) -> Block:
        if isinstance(block.ffn, MoELayer):
            expert_parallel(block, grid["ep"])
            fully_shard(block.ffn.experts, mesh=grid["dp"])
        fully_shard(block, mesh=everyone)
        return block

    model = Decoder(recipe, shard)
    fully_shard(model, mesh=everyone, reshard_after_forward=True)  # or an evaluation would leave it gathered
    return model
