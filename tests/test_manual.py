"""The examples in the README and the manual run, against a real server, and their links lead somewhere."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hipserve
from benchmarks import report
from tests.conftest import require
from tests.service.support import Server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def what_the_reader_has():
    return {
        "hipserve": hipserve,
        "x_array": np.ones((8, 3, 32, 32), np.float32),
        "w_array": np.ones((16, 3, 3, 3), np.float32),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("manual")) as running:
        yield running


# The fusion compiler's page quotes a formula, not a program.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, "python") and page.stem != "fusion"], ids=lambda page: page.name
)
def test_python_examples_run(page, server, monkeypatch, tmp_path):
    connect, names = hipserve.Client, what_the_reader_has()
    for name in ("Client", "local"):
        monkeypatch.setattr(hipserve, name, lambda *_: connect(server.url))
    monkeypatch.chdir(tmp_path)
    for example in examples(page, "python"):
        exec(compile(example, page.name, "exec"), names)
    if "graph" in names:
        assert names["graph"].validate().outputs
    else:
        assert names["logits"].shape == (8, 10)


def test_the_readmes_curl_example(server):
    require(shutil.which("curl"), "curl")
    (script,) = [example for example in examples(ROOT / "README.md", "sh") if "curl" in example]
    script = "export no_proxy='*'\n" + script.replace("localhost:8000", server.url)
    reply = subprocess.run(["sh", "-e", "-c", script], cwd=ROOT, capture_output=True, check=True).stdout
    assert json.loads(reply)["outputs"][0]["data"] == [54, 63, 90, 99]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_benchmark_tables_are_those_of_the_result_files():
    assert report.PAGE.read_text() == report.rendered()
