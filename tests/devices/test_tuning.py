"""Every candidate that tuning may choose is right, and one that is wrong cannot win."""

import dataclasses

import pytest

from hipserve.engines.numpy import reference
from hipserve.graph import Graph
from hipserve.verify import compare, random_inputs
from hipserve.worker import tuner
from tests.harness import compile_all

TUNED = {"global.benchmarking": 1}


def convolution_and_batchnorm(g):
    y = g.conv_fprop(g.tensor("x", (3, 16, 9, 11)), g.tensor("w", (72, 16, 3, 3)), padding=1)
    return g.relu(g.batchnorm(y, g.tensor("scale", (1, 72, 1, 1)), g.tensor("bias", (1, 72, 1, 1)))[0])


def deep_matmul(g):
    return g.gelu(
        g.matmul(g.tensor("a", (130, 1100)), g.mul(g.tensor("b", (1100, 140)), 0.03).set_data_type("float16"))
    )


def long_rows(g):
    return g.layernorm(g.tensor("x", (3, 20_001)), g.tensor("scale", (20_001,)), g.tensor("bias", (20_001,)))[0]


def pooling(g):
    return g.resample_fwd(g.tensor("x", (1, 16, 4, 16, 15)), "maxpool", 3, stride=1, padding=1)[0]


def graph_of(build):
    graph = Graph(io_data_type="float16")
    build(graph).set_output()
    return graph.validate()


@pytest.mark.parametrize("build", [convolution_and_batchnorm, deep_matmul, long_rows, pooling])
def test_every_candidate_is_right(run_gpu, build):
    graph = graph_of(build)
    inputs, trials = random_inputs(graph), run_gpu.draft(graph, knobs=TUNED).trials
    expected, most = reference(graph, inputs), max(len(trial.candidates) for trial in trials)
    assert most > 2
    for choice in range(most):
        drafted = run_gpu.draft(graph, knobs=TUNED, choices={t.key: choice % len(t.candidates) for t in trials})
        assert not drafted.trials
        with run_gpu.load(drafted.plan, drafted.sources) as resident:
            resident.upload(inputs)
            assert not compare(graph, expected, resident.run())


def test_a_wrong_candidate_cannot_win(run_gpu):
    graph = graph_of(lambda g: g.add(g.tensor("a", (64, 64)), g.tensor("b", (64, 64))))
    drafted = run_gpu.draft(graph, knobs=TUNED)
    (trial,), sources = drafted.trials, drafted.sources
    (wrong,) = trial.candidates[1].kernels
    source = sources[wrong]
    sources[wrong] = dataclasses.replace(source, text=source.text.replace("tl.store(", "pass  # "))
    binaries = compile_all(sources, run_gpu.device.target)
    assert set(tuner.measure(run_gpu.device, trial, binaries)) == set(range(len(trial.candidates))) - {1}
    assert tuner.choose(run_gpu.device, trial, binaries) != 1
