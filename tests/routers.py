"""Router settings and small layers that the tests of the modules share."""

import torch
from torch import nn

from moe_kernels.modules import MoELayer, Routing, TopKRouter

H, I, E, K = 12, 6, 8, 2  # noqa: E741

EVERY_LOSS = {"balance_loss": 0.5, "sequence_balance_loss": 0.3, "global_balance_loss": 0.2, "z_loss": 0.1}
SETTINGS = {
    "default": {},
    "losses": {"normalize": False, "bias": True, **EVERY_LOSS},
    "groups": {"score": "sigmoid", "scale": 2.5, "num_groups": 4, "top_groups": 2, "bias_step": 0.01},
    "quantile": {"score": "sqrt_softplus", "bias_rule": "quantile", "bias_step": 0.5},
    "sinkhorn": {"selection": "sinkhorn"},
    "expert_choice": {"selection": "expert_choice", "normalize": False},
    "rounding": {"round_to": 4},
    "drop_position": {"capacity_factor": 0.75},
    "drop_weight": {"capacity_factor": 0.75, "drop": "weight"},
}


class CosineRouter(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = nn.Parameter(torch.randn(E, H))

    def forward(self, x):
        similarity = nn.functional.cosine_similarity(x[..., None, :], self.keys, dim=-1)
        weights, ids = similarity.topk(K)
        return Routing(ids, weights, loss=self.keys.square().mean())


def make_layer(device, *, dtype=None, shared=0, **settings):
    router = TopKRouter(H, E, K, device=device, dtype=dtype, **settings)
    return MoELayer(H, I, E, K, router=router, shared_ffn_size=shared, device=device, dtype=dtype)


def router_on_logits(device, top_k=K, **settings):
    """A router whose input is its logits."""
    router = TopKRouter(E, E, top_k, device=device, **settings)
    with torch.no_grad():
        router.weight.copy_(torch.eye(E))
    return router


def switch_loss(probs, ids, pooled_ids=None):
    """Switch Transformer, equations 4 to 6, with each of a token's K slots counting 1 / K."""
    ids = ids if pooled_ids is None else pooled_ids
    return E * sum((ids == i).sum().double() / ids.numel() * probs[:, i].mean() for i in range(E))


def take_gradients(model):
    """All the parameters' gradients in one vector. Clears them."""
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    model.zero_grad()
    return grads
