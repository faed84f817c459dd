"""Convolutions and poolings whose kernels share loads, pad operands or bundle groups."""

import numpy as np
import pytest

from hipserve.engines.contraction import convolution
from hipserve.engines.fusion import grids
from hipserve.engines.fusion.lower import windows
from hipserve.engines.layout import channels_last
from hipserve.graph import Graph
from hipserve.verify import random_inputs
from tests.cases.case import Case
from tests.devices.test_generated_kernels import assert_right, seeded
from tests.devices.test_in_place import assert_same_in_place


@pytest.fixture
def shared_loads(monkeypatch):
    """Small images get the blocks of windows that large ones do."""
    monkeypatch.setattr(windows, "_FEWEST_THREADS", 1)


def test_an_infinite_pixel_reaches_only_its_own_windows(run_gpu):
    """A stem's filters are padded with zero taps, which lie on real pixels."""
    graph = Graph(io_data_type="float16")
    graph.conv_fprop(graph.tensor("x", (1, 3, 12, 12)), graph.tensor("w", (8, 3, 3, 3)), stride=2).set_output()
    inputs = random_inputs(graph.validate())
    inputs["x"][0, 0, 5, 5] = float("inf")
    assert_right(run_gpu, graph, inputs)


@pytest.mark.parametrize("seed", seeded(20, 80))
def test_a_depthwise_weight_gradient_tap_by_tap(run_gpu, monkeypatch, seed):
    monkeypatch.setattr(convolution, "_WORTH_UNROLLING", 0)
    monkeypatch.setattr(grids, "_WORTH_SPLITTING", 32768 if seed % 3 else 16)
    case = Case(seed)
    rank, groups, multiple = case.pick([1, 2, 2, 3]), case.between(2, 9), case.pick([1, 1, 2])
    taps, stride, dilation = (case.dims(rank, 1, high) for high in (7 - 4 * (rank == 3), 2, 2))
    outputs, padding = (case.pick([3, 4, 7, 11, 13]), *case.dims(rank - 1, 2)), [each // 2 for each in taps]
    along = zip(outputs, taps, stride, dilation, padding, strict=True)
    image = [(count - 1) * step + (size - 1) * gap + 1 - 2 * pad for count, size, step, gap, pad in along]
    dy, x = case.input("dy", (2, groups * multiple, *outputs)), case.input("x", (2, groups, *image))
    settings = {"stride": stride, "dilation": dilation, "padding": padding}
    mode = case.pick(["convolution", "cross_correlation"])
    dw = case.graph.conv_wgrad(dy, x, (groups * multiple, 1, *taps), conv_mode=mode, **settings)
    case.output("dw", case.graph.sub(case.input("w", dw.dims), dw) if case.chance() else dw)
    assert_right(run_gpu, *case.finish())


@pytest.mark.usefixtures("shared_loads")
@pytest.mark.parametrize("seed", seeded(24, 96))
def test_blocks_of_windows_that_do_not_divide_the_image(run_gpu, seed):
    case = Case(seed)
    graph, channels, stride = case.graph, case.pick([7, 8, 12]), case.pick([1, 1, 2])
    image = [case.pick([13, 17, 21, 37]) for _ in range(case.pick([1, 2, 2]))]
    x, y = (3, channels, *image), (3, channels, *((extent - 1) // stride + 1 for extent in image))
    w, settings = (channels, 1, *[3] * len(image)), {"stride": stride, "padding": 1}
    match case.turn(["fprop", "dgrad", "pool", "unpool"]):
        case "fprop":
            result = graph.conv_fprop(case.input("x", x), case.input("w", w), **settings)
        case "dgrad":
            result = graph.conv_dgrad(case.input("dy", y), case.input("w", w), x, **settings)
        case "pool":
            result, index = graph.resample_fwd(case.input("x", x), "maxpool", 3, case.chance(), **settings)
            case.output("index", index)
        case _:
            result = graph.resample_bwd(case.input("dy", y), "avgpool_exclude_padding", 3, x, **settings)
    case.output("out", graph.add(result, case.input("residual", result.dims)) if case.chance() else result)
    assert_right(run_gpu, *case.finish())


@pytest.mark.usefixtures("shared_loads")
def test_windows_that_two_blocks_hold_are_added_in_place_once(run_gpu):
    graph, dims = Graph(), (1, 2, 37, 301)
    y, _ = graph.resample_fwd(graph.tensor("x", dims), "maxpool", 3, stride=1, padding=1)
    graph.add(y, graph.tensor("old", dims)).set_output()
    assert assert_same_in_place(run_gpu, graph, random_inputs(graph.validate())) == {"old"}


@pytest.mark.parametrize("seed", seeded(36, 180))
def test_small_groups_keep_what_is_not_finite_to_themselves(run_gpu, seed):
    case = Case(seed)
    graph, groups = case.graph, case.pick([2, 6, 7, 16])
    channels, filters = case.pick([1, 2, 3, 4, 8]), case.pick([2, 4, 5, 8])
    taps, stride, side = case.pick([1, 3, 3, 7]), case.pick([1, 1, 2]), case.between(3, 12)
    x, w = (2, groups * channels, side, side), (groups * filters, channels, taps, taps)
    y = (2, groups * filters, *[(side - 1) // stride + 1] * 2)
    settings = {"stride": stride, "padding": taps // 2, "conv_mode": case.pick(["convolution", "cross_correlation"])}
    match case.turn(["fprop", "dgrad", "wgrad"]):
        case "fprop":
            result = graph.conv_fprop(case.input("first", x, broadcast=False), case.input("w", w), **settings)
        case "dgrad":
            result = graph.conv_dgrad(case.input("first", y, broadcast=False), case.input("w", w), x, **settings)
        case _:
            result = graph.conv_wgrad(case.input("dy", y), case.input("first", x, broadcast=False), w, **settings)
    case.output("out", graph.neg(result) if case.chance() else result)
    if case.chance():
        case.output("sums", graph.reduction(result, "add", axes=[0, 2, 3]))
    graph, inputs = case.finish()
    inputs["first"][0, 0, 0, 0] = case.pick([np.inf, np.inf, np.nan, 1])
    assert_right(run_gpu, graph, inputs)


@pytest.mark.parametrize("data_type", ["float32", "float64"])
@pytest.mark.parametrize("direction", ["fprop", "dgrad", "wgrad"])
def test_wide_types_with_channels_that_are_not_whole_vectors(run_gpu, direction, data_type):
    graph = Graph(io_data_type=data_type, compute_data_type=data_type)
    x, w, y = (2, 19, 9, 7), (21, 19, 3, 3), (2, 21, 9, 7)
    operands = {"fprop": (x, w), "dgrad": (y, w), "wgrad": (y, x)}[direction]
    tensors = [graph.tensor(dim=dims) for dims in operands]
    getattr(graph, f"conv_{direction}")(*tensors, padding=1).set_output()
    assert_right(run_gpu, graph, random_inputs(graph.validate()))


def test_a_nan_in_another_group_costs_float32_no_precision(run_gpu):
    graph = Graph()
    graph.conv_fprop(graph.tensor("x", (1, 8, 6, 6)), graph.tensor("w", (8, 4, 1, 1))).set_name("y").set_output()
    x = np.zeros((1, 8, 6, 6), np.float32)
    x[0, :3, 0, 0], x[0, 7, 0, 1] = [1e8, 1, -1e8], np.nan
    exact = run_gpu.device.target.has_float64_cores
    assert run_gpu(graph.validate(), {"x": x, "w": np.ones((8, 4, 1, 1), np.float32)})["y"][0, 0, 0, 0] in {
        1,
        int(exact),
    }


@pytest.mark.parametrize("groups, narrow", [(2, "w"), (1, "x")], ids=["between-groups", "around-the-image"])
def test_e8m0_has_no_zero_to_pad_with(run_gpu, groups, narrow):
    graph, dims = Graph(io_data_type="bfloat16"), {"x": (1, 3 * groups, 6, 6), "w": (8, 3, 3, 3)}
    x, w = (graph.tensor(name, dims[name], data_type="fp8_e8m0" if name == narrow else None) for name in "xw")
    graph.conv_fprop(x, w, padding=1).set_name("y").set_output()
    inputs = {name: np.zeros(dims[name], np.float32) + (name == narrow) for name in "xw"}
    if narrow == "w":
        inputs["x"][:, 3:] = 2.0**120  # only the second group sees it
    else:
        inputs["w"][:, :, 0, 0] = 2.0**120  # the first output has only padding under this tap
    assert run_gpu(graph.validate(), inputs)["y"][0, 0, 0, 0] == 0


@pytest.mark.parametrize("data_type", ["int8", "float16", "float32"])
@pytest.mark.parametrize("dims", [(6, 128, 7, 7), (64, 64, 3, 3), (5, 24, 3, 9)])
def test_a_transpose_of_odd_images_moves_every_element(run_gpu, dims, data_type):
    """Two neighbours in a tile may lie in different images, so no kernel may declare them contiguous."""
    graph = Graph(io_data_type=data_type)
    graph.identity(graph.tensor("x", dims)).set_output().set_name("y").set_stride(channels_last(dims))
    x = np.arange(np.prod(dims)).reshape(dims) % 127
    assert (run_gpu(graph, {"x": x})["y"] == x).all()
