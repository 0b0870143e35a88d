"""These tests skip without the frameworks' own packages. `.ci/frameworks` installs those and runs them."""

import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    with Ranks("tests.frameworks.test_megatron", "tests.frameworks.test_torchtitan") as launcher:
        yield launcher
