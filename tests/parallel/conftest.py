import pytest
import torch

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    with Ranks("tests.parallel.test_mixes", "transformers.models.qwen3_moe.modeling_qwen3_moe") as launcher:
        yield launcher


@pytest.fixture(params=[1, 2, 4], ids=lambda count: f"{count} cards")
def cards(request):
    """A number of ranks for NCCL, which needs a card for each."""
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return request.param
