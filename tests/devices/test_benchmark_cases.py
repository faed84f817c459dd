"""The benchmark's graphs and their PyTorch peers do the same work."""

import numpy as np
import pytest
import torch

from benchmarks.kernels import timing, width  # noqa: F401  (it registers its cases)
from benchmarks.kernels.case import FAMILIES, build


@pytest.mark.parametrize("name", [name for name in FAMILIES if "-tiny-" in name])
def test_a_tiny_case_agrees_with_its_peer_in_float64(run_gpu, name):
    case = build(name)
    inputs = timing.random_inputs(case, "cpu")
    outputs = run_gpu(case.graph, {own.name: data.double() for own, data in zip(case.inputs, inputs, strict=True)})
    for own, expected in zip(case.outputs, timing.reference(case, inputs), strict=True):
        found = torch.from_numpy(outputs[own.name].astype(np.float64))
        assert timing.relative_error(found, expected) <= timing.tolerance(case)
