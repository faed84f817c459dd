import pytest

from tests.conftest import runner


@pytest.fixture
def cpu():
    return runner("cpu")
