import pytest
import torch

import hipserve
from tests.harness import device_names


@pytest.fixture(scope="session")
def device():
    """A GPU if there is one. The interpreter is too slow for many steps, and has a test of its own."""
    names = [name for name in device_names() if name != "interpreter"]
    return names[-1] if names else pytest.skip("HIPSERVE_TEST_DEVICES lists only the interpreter")


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def client(device, cache_dir):
    with hipserve.local(device, cache_dir=cache_dir) as client:
        yield client


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
