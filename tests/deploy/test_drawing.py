"""`hipserve plan --draw`, read back through Graphviz."""

import json
from xml.etree import ElementTree

import hipserve
from tests.deploy.support import call, saved, tool
from tests.service.support import COMMAND

NAME = 'a"]; x -> y [\\N &lt; <b>\\'


def draw(folder, file, *more, **options):
    graph = hipserve.Graph()
    hidden = graph.relu(graph.matmul(graph.tensor(NAME, (4, 8)), graph.tensor("w\n1", (8, 16))))
    graph.matmul(hidden, graph.tensor("v", (16, 2))).set_output().set_name("y")
    arguments = saved(graph, folder), *more, "--target=interpreter", f"--cache-dir={folder}/cache"
    return call(*COMMAND, "plan", *arguments, f"--draw={folder / file}", **options)


def test_each_step_is_a_box_around_its_nodes(tmp_path):
    draw(tmp_path, "plan.dot", env={"PATH": ""})
    picture = json.loads(call(tool("dot"), "-Tjson0", tmp_path / "plan.dot").stdout)
    labels = [each["label"] for each in picture["objects"]]
    boxes = [[labels[node] for node in each["nodes"]] for each in picture["objects"] if "nodes" in each]
    assert boxes == [["0: matmul", "1: relu_fwd"], ["2: matmul"]] and labels[0].startswith("step 0: TRITON_MATMUL")
    edges = {(labels[edge["tail"]], labels[edge["head"]]): edge for edge in picture["edges"]}
    assert len(edges) == 6 and edges["0: matmul", "1: relu_fwd"]["style"] == "dashed"
    assert edges["1: relu_fwd", "2: matmul"]["label"] == "FP32 [4, 16]"


def test_names_stay_text(tmp_path):
    tool("dot")
    draw(tmp_path, "plan.SVG")
    assert {NAME, "w\\n1"} < {text.text for text in ElementTree.parse(tmp_path / "plan.SVG").findall(".//{*}text")}


def test_what_cannot_be_drawn_is_one_line(tmp_path):
    (line,) = draw(tmp_path, "plan.svg", env={"PATH": ""}, status=1).stderr.splitlines()
    assert "needs Graphviz" in line and not (tmp_path / "plan.svg").exists()
    assert "one graph, not 2" in draw(tmp_path, "plan.dot", "other", status=2).stderr
