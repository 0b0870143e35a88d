import pytest
import torch

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    models = [f"transformers.models.{family}.modeling_{family}" for family in ("qwen3_moe", "gpt_oss")]
    with Ranks("tests.parallel.test_mixes", "tests.parallel.test_adapters", *models) as launcher:
        yield launcher


@pytest.fixture(params=[1, 2, 4], ids=lambda count: f"{count} cards")
def cards(request):
    """A number of ranks for NCCL, which needs a card for each."""
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return request.param
