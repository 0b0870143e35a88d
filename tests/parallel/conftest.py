import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    with Ranks() as launcher:
        yield launcher
