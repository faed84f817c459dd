import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import require

SCHEMAS = Path(__file__).parents[2] / "schemas"


@pytest.fixture
def flatc(tmp_path):
    """Converts between a FlatBuffer (bytes) and flatc's own JSON (text)."""
    require(shutil.which("flatc"), "flatc")

    def convert(content, schema="graph.fbs"):
        binary, text = tmp_path / "graph.bin", tmp_path / "graph.json"
        command = ["flatc", "--strict-json", "-o", tmp_path]
        if isinstance(content, bytes):
            binary.write_bytes(content)
            subprocess.run([*command, "--json", "--raw-binary", SCHEMAS / schema, "--", binary], check=True)
            return text.read_text()
        text.write_text(content)
        subprocess.run([*command, "--binary", SCHEMAS / schema, text], check=True)
        return binary.read_bytes()

    return convert
