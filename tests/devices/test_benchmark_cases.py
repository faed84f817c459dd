"""The benchmark's graphs and their PyTorch peers do the same work."""

import pytest

from benchmarks.kernels import timing, width  # noqa: F401  (it registers its cases)
from benchmarks.kernels.case import FAMILIES, build


@pytest.mark.parametrize("name", [name for name in FAMILIES if "-tiny-" in name and FAMILIES[name] == "width"])
def test_a_tiny_case_agrees_with_its_peer_in_float64(run_gpu, name):
    case = build(name)
    inputs = timing.random_inputs(case, "cpu")
    outputs = run_gpu(case.graph, {own.name: data.double() for own, data in zip(case.inputs, inputs, strict=True)})
    assert timing.error_of_arrays(case, inputs, outputs) <= timing.tolerance(case)
