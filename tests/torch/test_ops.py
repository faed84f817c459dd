"""Each lowering and its gradient, in float64 against PyTorch. The CPU device runs them in their own types."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hipserve import InvalidRequest
from hipserve.client.layout import as_array
from hipserve.graph import Graph, Sdpa
from hipserve.torch.assembly import Assembly, Output
from hipserve.torch.capture import Capture
from hipserve.torch.state import as_tensor
from hipserve.torch.values import Input
from tests.conftest import runner

ROWS, IMAGE, HEADS = (4, 6), (2, 4, 7, 6), (2, 4, 5, 3)
PAST = torch.ones(5, 5, dtype=torch.bool).tril()


def labels(x, count=6):
    """Integers that depend on the data."""
    return (x.detach().abs() * 100).long() % count


def write_through_views(x):
    y = torch.zeros(5, 7, dtype=x.dtype)
    y[1:, :6] = x
    y[0].add_(1)
    y.t()[2:4, 1:] *= x.t()[:2]
    y[::2, 1::3] = x[:3, :2]
    y.view(-1)[3:9] -= x[0]
    y.diagonal().mul_(2)
    y[[0, 3]] = x[0, 0]
    y[y > 1] = 0.5
    return y.unsqueeze_(0)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


def padding(x):
    return x[:, :1, None, :, 0] > -0.5


CASES = {
    "arithmetic": (lambda x, y: torch.add(2 - x, y, alpha=3) / (y.abs() + 1) - x.sub(2, alpha=4) * -y, ROWS, (6,)),
    "curves": (lambda x: x.sin() + (x * 50).cos() + (x / 4).tan() + x.erf() + x.exp() + x.expm1() + x.sigmoid(), ROWS),
    "roots": (lambda x: (y := x.abs()).sqrt() + y.rsqrt() + y.log() + y.log1p() + y.reciprocal() + y**1.7, ROWS),
    "powers": (lambda x: x**2 + x**3 + x**-2 + x**0 + x**5 + 2**x + x.abs() ** -0.5, ROWS),
    "tensor-powers": (lambda x, y: x.abs() ** y + x.detach() ** labels(y, 4) + x.exp2(), ROWS, ROWS),
    "other-curves": (lambda x: x.sinh() + x.cosh() + x.abs().log2() + x.abs().log10(), ROWS),
    "rounding": (lambda x: x.round(decimals=1) + (x * 3).trunc() + x.frac() + ((labels(x, 9) - 4) / 2).round(), ROWS),
    "steps": (lambda x: x.floor() + x.ceil() + x.sign() + x.isnan() + x.clamp(-0.5, 0.7) + x.clamp(min=0), ROWS),
    "activations": (lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.relu6(x * 5) + x.tanh(), ROWS),
    "more-activations": (lambda x: F.elu(x) + F.softplus(x) + F.leaky_relu(x) + F.hardswish(x) + F.mish(x), ROWS),
    "gates": (lambda x, a: F.glu(x).sum() + F.prelu(x, a) + F.logsigmoid(x), ROWS, (6,)),
    "choices": (lambda x, y: torch.where((x > y) ^ ~(y < 0), x, 2.0).masked_fill(y >= 1, -3).maximum(y), ROWS, ROWS),
    "integers": (lambda x: x * ((n := labels(x, 9) - 4) // 2 + n % -3 + n.div(3, rounding_mode="trunc") + n / 4), ROWS),
    "booleans": (lambda x, y: x * ((x > 0) + (y > 0)) + (x > 1) * (y < 1) * y + (x > 0).sum(0) + x.bool(), ROWS, ROWS),
    "sums": (lambda x: x.sum() + x.mean(1, True) + x.amax(0) + x.var(0) + x.std() + x.logsumexp(0), ROWS),
    "extremes": (
        lambda x: x.max() + x.min(0).values + x.argmax(0) + x.argmin() + (x > 1).any(0) + (x > -1).all(),
        ROWS,
    ),
    "top": (lambda x: x.topk(3).values * x.topk(3).indices + labels(x, 3).topk(3, largest=False).values, ROWS),
    "sorting": (lambda x: x.sort(0).values + labels(x, 3).sort(stable=True, descending=True).indices, ROWS),
    "long-top": (lambda x: x.flatten(2).topk(20).values, IMAGE),
    "norms": (lambda x: F.normalize(x) + x.norm(1) + x.norm(3, 0) + x.norm(math.inf), ROWS),
    "running-sum": (lambda x: x.cumsum(1) + (x > 0).cumsum(0), ROWS),
    "axis-of-one": (lambda x: x.sum(1) + x.norm(dim=1) + x.softmax(1)[:, 0] + x.sum().sum(), (4, 1)),
    "scalar-axis": (lambda x: x.sort().values + x.topk(1).values + x.cumsum(0) + x.flip(0) + x.max(0).values, ()),
    "views": (lambda x: x.permute(0, 2, 3, 1).reshape(14, 24)[1::3, 2:9].t().contiguous().view(-1)[4:], IMAGE),
    "joins": (lambda x: torch.cat([x.new_empty(0), *x.split([2, 4], 1)[::-1], torch.stack(x.unbind(0))], 1), ROWS),
    "moves": (
        lambda x: (
            x.flip(0, 1).roll((2, -1), (1, 0)).roll(3).repeat(2, 1).tril(1)
            + x[:, :1].expand(-1, 6).repeat_interleave(2, 0)
        ),
        ROWS,
    ),
    "padding": (lambda x: F.pad(F.pad(x, (1, -2, 0, 3), value=2), (2, 1, 1, 0), "reflect"), IMAGE),
    "replication": (lambda x: F.pad(x, (3, -1, 0, 2), "replicate"), IMAGE),
    "writes": (write_through_views, ROWS),
    "lookups": (lambda x: x.gather(1, labels(x)[:3, :2]).sum() + x.index_select(0, labels(x[0], 4)), ROWS),
    "indexing": (lambda x: x[:, labels(x[0, 0], 4) - 2].sum() + x[[0, 1], :, labels(x[:, 0, 0, 0], 7)], IMAGE),
    "embedding": (lambda x: F.embedding(labels(x, 4), x, padding_idx=1), ROWS),
    "bags": (
        lambda x: (
            F.embedding_bag(labels(x[:3], 4), x, padding_idx=-1)
            + F.embedding_bag(labels(x[0], 4), x, torch.tensor([0, 2, 2]), mode="mean")
            + F.embedding_bag(
                labels(x[1], 4),
                x,
                torch.tensor([0, 1, 4, 6]),
                mode="sum",
                per_sample_weights=x[2],
                include_last_offset=True,
            )
        ),
        ROWS,
    ),
    "fills": (lambda x: x.index_fill(1, labels(x[0, :3]), 2) + x.index_put((labels(x[0], 4),), x.new_ones(())), ROWS),
    "one-hot": (
        lambda x: x * torch.zeros_like(x).scatter_(1, labels(x[:, :1]), 1.0) + F.one_hot(labels(x[:, 0]), 6),
        ROWS,
    ),
    "scatter": (lambda x: x.scatter(1, labels(x[:, :3]), 2.0) + x.scatter(0, labels(x[:0]), 1.0), ROWS),
    "byte-labels": (lambda x: F.cross_entropy(x, labels(x[:, 0]).byte()), ROWS),
    "cross-entropy": (
        lambda x: F.cross_entropy(x, labels(x[:, 0]), x[0].detach().abs(), ignore_index=2, label_smoothing=0.1),
        ROWS,
    ),
    "unweighted-cross-entropy": (
        lambda x: (
            F.cross_entropy(x, labels(x[:, 0], 3), ignore_index=2, label_smoothing=0.1)
            + F.cross_entropy(x * 300, labels(x[:, 1]), reduction="sum")
            + F.cross_entropy(x, x.softmax(0))
        ),
        ROWS,
    ),
    "distributions": (lambda x, y: torch.distributions.Normal(x, y.exp()).log_prob(y), ROWS, ROWS),
    "pixel-loss": (lambda x: F.cross_entropy(x, labels(x[:, 0], 4), reduction="none"), IMAGE),
    "losses": (
        lambda x, y: (
            F.mse_loss(x, y)
            + F.l1_loss(x, y)
            + F.smooth_l1_loss(x, y)
            + F.binary_cross_entropy_with_logits(x, y.sigmoid())
        ),
        ROWS,
        ROWS,
    ),
    "products": (
        lambda x, y: torch.baddbmm(x[0, :1], torch.einsum("ij,bkj->bik", x, y), y, beta=2, alpha=3) + x @ x[0] @ x,
        ROWS,
        (2, 3, 6),
    ),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "convolution-same": (lambda x, w: F.conv1d(x, w, padding="same"), (2, 3, 8), (4, 3, 3)),
    "convolution-3d": (lambda x, w: F.conv3d(x, w, padding=1), IMAGE, (3, 2, 2, 3, 3)),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2), IMAGE, (4, 3, 3, 3), (6,)),
    "max-pool": (
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True).sum() + F.max_pool3d(x, 2).sum() + F.max_pool1d(x[0], 2),
        IMAGE,
    ),
    "average-pool": (lambda x: F.avg_pool2d(x, 3, 2, 1).sum() + F.avg_pool2d(x, 2, ceil_mode=True), IMAGE),
    "adaptive-pool": (lambda x: F.adaptive_avg_pool2d(x, (7, 2)) + F.adaptive_max_pool2d(x, (1, 2)), IMAGE),
    "uneven-pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 8)), IMAGE),
    "nearest": (
        lambda x: F.interpolate(x, scale_factor=2).sum(3, True) + F.interpolate(x, (14, 4), mode="nearest-exact"),
        IMAGE,
    ),
    "bilinear": (
        lambda x: (
            F.interpolate(x, (9, 4), mode="bilinear") + F.interpolate(x, (9, 4), mode="bicubic", align_corners=True)
        ),
        IMAGE,
    ),
    "other-ranks": (
        lambda x: (
            F.interpolate(x[0], scale_factor=2.3, mode="linear").sum()
            + F.interpolate(x[0], scale_factor=0.6).sum()
            + F.interpolate(x[None], scale_factor=(1, 1.7, 0.5), mode="trilinear")
        ),
        IMAGE,
    ),
    "antialiased": (lambda x: F.interpolate(x, (2, 9), mode="bicubic", antialias=True), IMAGE),
    "grid": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGE, (2, 3, 4, 2)),
    "pixel-shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "batch-norm": (
        lambda x, w: F.batch_norm(x, None, None, training=True) * F.batch_norm(x, w.detach(), w.detach().abs(), w, w),
        IMAGE,
        (4,),
    ),
    "layer-norms": (
        lambda x, w: F.layer_norm(x, (7, 6)) * F.layer_norm(x, (6,), w) + F.rms_norm(x, (6,), w, 1e-6),
        IMAGE,
        (6,),
    ),
    "weight-norm": (lambda v, g: torch._weight_norm(v, g), ROWS, (4, 1)),
    "rms-norm": (lambda x: F.rms_norm(x * 1e-8, (7, 6)), IMAGE),
    "group-norms": (lambda x, w: F.group_norm(x, 2, w, w) * F.instance_norm(x, weight=w), IMAGE, (4,)),
    "tracked-norm": (lambda x: F.instance_norm(x, x.new_zeros(4), x.new_ones(4)), IMAGE),
    "attention": (lambda q, k: attend(q, k, k, is_causal=True, scale=0.25, enable_gqa=True), HEADS, (2, 2, 6, 3)),
    "attention-bias": (lambda q, bias: attend(q, q, q, attn_mask=bias.expand(2, 4, 5, 5)), HEADS, (4, 1, 5)),
    "attention-padded": (lambda q: attend(q, q, q, attn_mask=PAST & padding(q)), HEADS),
    "attention-window": (lambda q: attend(q, q, q, attn_mask=PAST.triu(-1)) + attend(q, q, q, attn_mask=~PAST), HEADS),
    "attention-ranks": (
        lambda q: attend(q[0], q[1], q[0]) + attend(q[None], q[:, None], q[:, None], attn_mask=PAST),
        HEADS,
    ),
}

LAYERS = {
    "lstm": (lambda: nn.LSTM(3, 4, 2, batch_first=True), lambda layer, x: layer(x)[0]),
    "projected": (lambda: nn.LSTM(3, 4, bias=False, bidirectional=True, proj_size=2), lambda layer, x: layer(x)[1][0]),
    "gru": (lambda: nn.GRU(3, 4, bidirectional=True), lambda layer, x: layer(x)[0]),
    "cross-attention": (lambda: nn.MultiheadAttention(3, 1), lambda layer, x: layer(x[:1], x, x, x[..., 0].t() > 2)[0]),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(3, 1, 4, 0.0, batch_first=True),
        lambda layer, x: layer(x, x * 2, nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)),
    ),
}


def with_gradients(function, tensors):
    """The incoming gradient depends on the data, or PyTorch itself would evaluate a linear op's gradient."""
    result = function(*tensors)
    weights = (torch.arange(result.numel(), dtype=result.dtype) + tensors[0].detach().mean()).sin().view(result.shape)
    return [result, *torch.autograd.grad((result * weights).sum(), tensors)]


def lowered(function, tensors, device="cpu"):
    """The graph of a function of tensors, and its results."""
    capture = Capture(nn.Identity(), {}, {})
    inputs = [Input(tuple(each.shape), each.dtype, str(position)) for position, each in enumerate(tensors)]
    fakes = [capture.tracer.tensor(each).requires_grad_(each.dtype.is_floating_point) for each in inputs]
    results = capture.run(lambda: function(fakes))
    assembly = Assembly({f"y{at}": Output(capture.tracer.read(each)) for at, each in enumerate(results)})
    arrays = {each.name: as_array(tensor.detach()) for each, tensor in zip(inputs, tensors, strict=True)}
    arrays |= {name: as_array(data) for name, data in assembly.constants.items()}
    arrays["seeds"] = np.arange(capture.tracer.seeds.size)
    graph = Graph.deserialize(assembly.graph.serialize())
    outputs = runner(device)(graph, {tensor.name: arrays[tensor.name] for tensor in graph.inputs})
    return graph, [as_tensor(outputs[f"y{at}"]).view(each.shape) for at, each in enumerate(results)]


def assert_lowers(function, tensors):
    tensors = [each.detach().double().requires_grad_() for each in tensors]
    graph, results = lowered(lambda fakes: with_gradients(function, fakes), tensors)
    torch.testing.assert_close(results, with_gradients(function, tensors), rtol=1e-9, atol=1e-9)
    return graph


@pytest.mark.parametrize("name", CASES)
def test_op_and_gradient(name):
    function, *shapes = CASES[name]
    assert_lowers(function, [torch.randn(shape) for shape in shapes])


LARGE = torch.tensor([2**40 + 1, -(2**33) - 5, 2**24 + 1, 123456789])
UNORDERED = torch.tensor([1, math.nan, math.inf, -math.inf, math.nan, math.inf, 1])
EXACT = {
    "division": (lambda n: [n // 3, n % 7, n.div(2**24 + 1, rounding_mode="trunc")], LARGE),
    "logarithms": (lambda x: [x[0].log2(), x[1].log10()], torch.tensor([[2.0], [10.0]]) ** torch.arange(-30, 31)),
    "powers": (lambda n: [2**n, n.exp2(), 10.0 ** (n // 4)], torch.arange(40)),
    "comparisons": (lambda x: [x == 0.1, x > 0.1, x <= torch.tensor(0.1)], torch.tensor([0.1, 0.2]).bfloat16()),
    "sorting": (lambda x: [x.argsort(stable=True, descending=down) for down in (False, True)], UNORDERED),
    "top": (lambda x: [x.topk(3).values, x.topk(5, largest=False).values], UNORDERED),
    "eight-bits": (lambda x: [x.to(torch.float8_e4m3fn).float() * 2], torch.tensor([0.3, -17.5])),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_pytorch_gets_exactly(name, device_name):
    function, x = EXACT[name]
    _, results = lowered(lambda tensors: function(*tensors), [x], device_name)
    torch.testing.assert_close(results, function(x), rtol=0, atol=0, equal_nan=True)


def test_powers_and_hyperbolic_functions_at_their_edges(device_name):
    def function(tensors):
        x, large = tensors
        return [x[:, None] ** x, large.cosh(), large.sinh()]

    x = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -3, math.inf, -math.inf, math.nan])
    tensors = [x, torch.tensor([0, 89.3, -89.3, 90, -math.inf])]
    _, results = lowered(function, tensors, device_name)
    expected = [each.float() for each in function([each.double() for each in tensors])]
    torch.testing.assert_close(results, expected, equal_nan=True)


@pytest.mark.parametrize("low, high", [(-3, 4), (2**40, 2**40 + 5)])
def test_random_integers_fill_their_range(low, high, device_name):
    _, (numbers,) = lowered(lambda _: [torch.randint(low, high, (200,))], [], device_name)
    assert numbers.unique().tolist() == list(range(low, high))


@pytest.mark.parametrize(
    "function, error, words",
    [
        (lambda x: F.cross_entropy(x, labels(x[:, 0]), label_smoothing=1.5), RuntimeError, "label_smoothing"),
        (lambda x: F.instance_norm(x[..., None]), ValueError, "more than 1 spatial"),
        (lambda x: F.embedding_bag(labels(x, 4), x, mode="sum", per_sample_weights=x[0]), ValueError, "same shape"),
        (lambda x: F.embedding_bag(labels(x[0], 4), x, torch.tensor([0, 7])), InvalidRequest, "the index holds"),
        (lambda x: F.embedding_bag(labels(x[0], 4), x, torch.tensor([0, 4, 2])), InvalidRequest, "the index holds"),
    ],
)
def test_a_mistake_gives_no_result(function, error, words):
    with pytest.raises(error, match=words):
        lowered(lambda tensors: [function(*tensors)], [torch.randn(ROWS)])


@pytest.mark.parametrize("name", LAYERS)
def test_layer_and_gradient(name):
    make, use = LAYERS[name]
    layer = make().double()
    assert_lowers(lambda x: use(layer, x), [torch.randn(2, 4, 3)])


@pytest.mark.parametrize(
    "mask, bias",
    [(lambda q: PAST, None), (lambda q: PAST.double().log(), None), (lambda q: PAST & padding(q), (2, 1, 1, 5))],
    ids=["boolean", "additive", "padded"],
)
def test_a_causal_mask_becomes_the_flag(mask, bias):
    graph = assert_lowers(lambda q: attend(q, q, q, attn_mask=mask(q)), [torch.randn(HEADS)])
    (node,) = (node for node in graph.nodes if isinstance(node, Sdpa))
    assert (node.causal_mask, node.attn_mask and node.attn_mask.dims) == (True, bias)


def test_attention_drops_the_same_weights_in_its_gradient():
    def function(tensors):
        q, v = tensors
        o = attend(q, q, v, dropout_p=0.5)
        return o, *torch.autograd.grad(o, v, v.detach())

    q, identity = torch.randn(HEADS, dtype=torch.float64), torch.eye(5, dtype=torch.float64).expand(2, 4, 5, 5)
    _, (weights, gradient) = lowered(function, [q, identity])
    torch.testing.assert_close(weights, 2 * attend(q, q, identity) * (weights != 0))
    torch.testing.assert_close(gradient, weights.mT)
    assert 0.35 < (weights == 0).double().mean() < 0.65


@pytest.mark.parametrize(
    "draw, mean, deviation",
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 * 12**-0.5),
        (lambda x: torch.randn(x.shape), 0, 1),
        (lambda x: torch.empty_like(x).normal_(2, 0.5), 2, 0.5),
        (lambda x: torch.empty_like(x).bernoulli_(0.2), 0.2, 0.4),
        (lambda x: torch.randint(-1, 2, x.shape).float(), 0, (2 / 3) ** 0.5),
        (lambda x: torch.randint(2**32, x.shape) / 2**32, 0.5, 12**-0.5),
        (lambda x: F.dropout1d(x[:, None, None], 0.5), 1, 1),
    ],
)
def test_random_ops_have_their_distribution(draw, mean, deviation):
    _, (numbers,) = lowered(lambda tensors: [draw(*tensors)], [torch.ones(20_000)])
    assert torch.std_mean(numbers) == pytest.approx((deviation, mean), abs=0.03)


def test_dead_repeated_and_constant_work_leaves_no_node():
    def function(tensors):
        (x,) = tensors
        x.tanh()
        return [x.exp() * x.exp() + torch.arange(6).cumsum(0).sqrt()]

    graph, _ = lowered(function, [torch.randn(ROWS)])
    assert [node.op for node in graph.nodes] == ["exp", "mul", "add"]


def test_writes_into_a_constant_leave_no_node():
    def function(tensors):
        mask = torch.zeros(ROWS)
        mask[1:3, ::2], mask[0] = 1, 2
        return [tensors[0] * mask]

    graph, (result,) = lowered(function, [x := torch.randn(ROWS)])
    assert [node.op for node in graph.nodes] == ["mul"]
    torch.testing.assert_close(result.float(), function([x])[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode, size", [("nearest", 82), ("nearest-exact", 41), ("linear", 1000)])
def test_a_long_axis_is_resized_as_pytorch_rounds_it(dtype, mode, size):
    x = torch.randn(1, 1, 30_002, dtype=dtype)
    _, (result,) = lowered(lambda tensors: [F.interpolate(*tensors, size, mode=mode)], [x])
    torch.testing.assert_close(result.to(dtype), F.interpolate(x, size, mode=mode))


def test_a_random_permutation_holds_each_number_once():
    _, (numbers,) = lowered(lambda _: [torch.randperm(50)], [])
    assert sorted(numbers.tolist()) == list(range(50)) != numbers.tolist()
