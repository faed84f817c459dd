import pytest

from tests.harness import device_names
from tests.service.support import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """On every device. Its staging memory is small, so that small tensors stream too."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, "--staging-bytes=64KiB", f"--unix-socket={folder}/socket", devices=device_names()) as server:
        yield server
        assert server.metric("hipserve_errors_total", code="internal") == 0
        assert server.metric("hipserve_device_restarts_total") == 0


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def http(server):
    return server.http
