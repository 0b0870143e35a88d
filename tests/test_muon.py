"""Muon with one matrix an expert."""

import copy

import pytest
import torch

from moe_kernels.modules import ExpertMuon


def test_each_expert_moves_as_under_torchs_muon_and_the_state_resumes(device):
    options = {"lr": 0.02, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    stack, matrix = torch.randn(3, 8, 4, device=device), torch.randn(4, 6, device=device)
    alone = [tensor.clone() for tensor in (*stack, matrix)]
    ours, theirs = (
        ExpertMuon([stack, matrix, torch.ones(2, 2)], **options),
        torch.optim.Muon(alone, **options),
    )
    for _ in range(3):
        stack.grad, matrix.grad = torch.randn_like(stack), torch.randn_like(matrix)
        stack.grad[1] = 0  # an idle expert
        for tensor, grad in zip(alone, (*stack.grad, matrix.grad), strict=True):
            tensor.grad = grad.clone()
        ours.step()
        theirs.step()
        state = copy.deepcopy(ours.state_dict())
        ours = ExpertMuon([stack, matrix, torch.ones(2, 2)])
        ours.load_state_dict(state)
    assert all(map(torch.equal, (*stack, matrix), alone))


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match=r"stacks of matrices, got one of shape \[4\]"):
        ExpertMuon([torch.ones(4)])
