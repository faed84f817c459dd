"""scatter_add on inputs large enough to be sorted, against NumPy's own."""

import numpy as np
import pytest

from hipserve.engines.fusion.lower import indexing, sorting
from hipserve.errors import InvalidRequest
from hipserve.graph import Graph
from tests.cases.custom import custom
from tests.devices.test_generated_kernels import assert_right, seeded

SPREADS = {
    "even": lambda rng, extent, count: rng.integers(-extent, extent, count),
    "padded": lambda rng, extent, count: np.where(rng.random(count) < 0.7, 3, rng.integers(0, extent, count)),
    "one-row": lambda rng, extent, count: np.full(count, extent - 1),
    "falling": lambda rng, extent, count: np.arange(count)[::-1] * extent // count,
}


@pytest.fixture(autouse=True)
def always_sort(monkeypatch):
    monkeypatch.setattr(indexing, "_QUICKER_THAN_SORTING", 0)


def scatter(count, extent, length, data_type):
    graph = Graph(io_data_type=data_type)
    updates, index = graph.tensor("updates", (count, length)), graph.tensor("index", (count,), data_type="int64")
    graph.scatter_add(updates, index, 0, (extent, length)).set_name("y").set_output()
    return graph


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(
    "count, extent, length, data_type",
    [
        (700, 9, 40, "float32"),
        (301, 1500, 1, "int64"),
        (37, 5, 1100, "float16"),
        pytest.param(8192, 50257, 768, "float32", marks=pytest.mark.gpu),
        pytest.param(1_000_003, 70_000, 3, "float32", marks=pytest.mark.gpu),
    ],
)
def test_sums_are_exact_however_the_indices_fall(run_gpu, monkeypatch, spread, count, extent, length, data_type):
    monkeypatch.setattr(sorting, "_PROBES_OF_A_LAUNCH", 0)  # several passes, the last with fewer ways
    rng, expected = np.random.default_rng(count), np.zeros((extent, length))
    inputs = {"updates": rng.integers(-9, 10, (count, length)), "index": SPREADS[spread](rng, extent, count)}
    np.add.at(expected, inputs["index"], inputs["updates"])
    assert np.array_equal(run_gpu(scatter(count, extent, length, data_type), inputs)["y"], expected)


@pytest.mark.parametrize("seed", seeded(12, 40))
def test_any_axis_strides_and_types(run_gpu, seed):
    assert_right(run_gpu, *custom(5 * seed + 3))


@pytest.mark.exhaustive
def test_keys_past_32_bits(run_gpu):
    count, extent = 2**15, 2**16 + 1
    index = np.full(count, extent - 1)
    index[::4] = 0
    y = run_gpu(scatter(count, extent, 1, "float32"), {"updates": np.ones((count, 1)), "index": index})["y"]
    assert (y[0], y[-1], y.sum()) == (count // 4, count * 3 // 4, count)


def test_an_infinite_update_reaches_only_its_own_row(run_gpu):
    updates, index = np.ones((64, 2)), np.arange(64) % 3
    updates[1, 0] = np.inf
    y = run_gpu(scatter(64, 4, 2, "float32"), {"updates": updates, "index": index})["y"]
    assert y.tolist() == [[22, 22], [np.inf, 21], [21, 21], [0, 0]]


@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_fails_the_request(run_gpu, index):
    with pytest.raises(InvalidRequest, match="outside the axis of 5"):
        run_gpu(scatter(3, 5, 2, "float32"), {"updates": np.ones((3, 2)), "index": np.array([4, index, 0])})
