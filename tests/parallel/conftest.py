import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    launcher = Ranks()
    yield launcher
    launcher.stop()
    launcher.folder.cleanup()
