"""Every node family on seeded shapes that no other benchmark holds, in both layouts and three types."""

import functools
import itertools
import math
import random

import torch
import torch.nn.functional as F

from benchmarks.kernels.attention import with_gradients
from benchmarks.kernels.case import case
from hipserve.engines.layout import channels_last
from hipserve.graph import Graph, row_major

aten = torch.ops.aten
TYPES = ("float32", "float16", "bfloat16")
SIZES = ("tiny", "odd", "large", "odd", "large")


class Shapes(random.Random):
    def __init__(self, name, size, last):
        super().__init__(name)
        self.size, self.last = size, last

    def extent(self, tiny, odd, large):
        """`large` extents are the round numbers of real models, and `odd` ones divide nothing."""
        if self.size == "large":
            return self.choice(large)
        return self.randint(2, tiny) if self.size == "tiny" else self.randint(odd // 2, odd) | 1

    def image(self):
        side = self.extent(9, 61, (32, 40, 48))
        return self.extent(3, 23, (32, 48)), self.extent(12, 99, (96, 160, 192)), side, side

    def rows(self):
        return self.extent(9, 6000, (6144, 10240)), self.extent(40, 3000, (640, 1536, 5120))


def pointwise(c, s):
    dims = s.image()
    x, gate = c.input(dims, last=s.last), c.input((*dims[:2], 1, 1))
    c.output(c.graph.mul(c.graph.swish(x), c.graph.sigmoid(gate)))
    c.function = lambda x, gate: F.silu(x) * gate.sigmoid()


def transpose(c, s):
    x = c.input(s.image(), last=s.last)
    y = c.graph.identity(x)
    c.output(y.set_stride((row_major if s.last else channels_last)(x.dims)))
    c.function = lambda x: x.contiguous(memory_format=torch.contiguous_format if s.last else torch.channels_last)


def reduction(c, s):
    axes = s.choice([[1], [2, 3], [0, 2, 3], [0], [0, 1, 2, 3]])
    c.output(c.graph.reduction(c.input(s.image(), last=s.last), "amax", axes=axes))
    c.function = lambda x: torch.linalg.vector_norm(x, math.inf, axes, keepdim=True)


def batchnorm(c, s):
    x = c.input(s.image(), last=s.last)
    scale, mean, inverse = (c.input((1, x.dims[1], 1, 1), "float32") for _ in range(3))
    if s.random() < 0.5:
        c.output(c.graph.batchnorm(x, scale, mean)[0])
        c.function = lambda x, scale, bias, _: F.batch_norm(x, None, None, scale.ravel(), bias.ravel(), True)
    else:
        c.output(*c.graph.batchnorm_backward(c.input(x.dims, last=s.last), x, scale, mean=mean, inv_variance=inverse))
        c.function = lambda x, scale, mean, inverse, dy: aten.native_batch_norm_backward(
            dy, x, scale.ravel(), None, None, mean.ravel(), inverse.ravel(), True, 1e-5, [True] * 3
        )


def layernorm(c, s):
    x = c.input(s.rows())
    scale = c.input(x.dims[1:])
    if s.last:
        c.output(c.graph.layernorm(x, scale, scale)[0])
        c.function = lambda x, scale: F.layer_norm(x, scale.shape, scale, scale)
    else:
        dy, mean, inverse = c.input(x.dims), *(c.input((x.dims[0], 1), "float32") for _ in range(2))
        c.output(*c.graph.layernorm_backward(dy, x, scale, mean=mean, inv_variance=inverse))
        c.function = lambda x, scale, dy, mean, inverse: aten.native_layer_norm_backward(
            dy, x, scale.shape, mean, inverse, scale, scale, [True] * 3
        )


def rmsnorm(c, s):
    x = c.input(s.rows())
    scale = c.input((1, x.dims[1]))
    if s.last:
        c.output(c.graph.rmsnorm(x, scale)[0])
        c.function = lambda x, scale: F.rms_norm(x, x.shape[1:], scale[0], 1e-5)
        return
    dy, inverse = c.input(x.dims), c.input((x.dims[0], 1), "float32")
    c.output(*c.graph.rmsnorm_backward(dy, x, scale, inverse)[:2])

    def formula(x, scale, dy, inverse):
        unit, scaled = x * inverse, dy * scale
        return (scaled - unit * (scaled * unit).mean(1, keepdim=True)) * inverse, (dy * unit).sum(0)

    c.reference = formula
    c.function = lambda x, scale, dy, inverse: aten._fused_rms_norm_backward(
        dy, x, x.shape[1:], inverse, scale[0], [True] * 2
    )


def dequantize(c, s):
    rows, blocks = s.rows()[0], s.extent(3, 90, (20, 48, 160))
    x, scale = c.input((rows, blocks * 32), "fp8_e4m3"), c.input((rows, blocks))
    c.output(c.graph.block_scale_dequantize(x, scale, 32), data_type=scale.data_type)
    c.function = lambda x, scale: x.to(scale.dtype).view(rows, blocks, 32) * scale[..., None]


def concat(c, s):
    batch, _, *image = s.image()
    c.output(c.graph.concat([c.input((batch, s.image()[1], *image), last=s.last) for _ in range(s.choice([2, 6]))], 1))
    c.function = lambda *pieces: torch.cat(pieces, 1)


def pooling(c, s):
    x, (window, stride) = c.input(s.image(), last=s.last), s.choice([(2, 2), (3, 1), (3, 2), (5, 1)])
    mode, function = s.choice([("maxpool", F.max_pool2d), ("avgpool_include_padding", F.avg_pool2d)])
    c.output(c.graph.resample_fwd(x, mode, window, stride=stride, padding=(window - 1) // 2)[0])
    c.function = lambda x: function(x, window, stride, (window - 1) // 2)


def pooling_backward(c, s):
    dims, (window, stride) = s.image(), s.choice([(2, 2), (3, 1), (3, 2)])
    geometry, padding = ([window] * 2, [stride] * 2, [(window - 1) // 2] * 2), (window - 1) // 2
    pooled = (*dims[:2], *[(dims[2] + 2 * padding - window) // stride + 1] * 2)
    dy, x = c.input(pooled, last=s.last), c.input(dims, last=s.last)
    if s.random() < 0.5:
        c.output(c.graph.resample_bwd(dy, "avgpool_include_padding", window, dims, stride=stride, padding=padding))
        c.function = lambda dy, x: aten.avg_pool2d_backward(dy, x, *geometry, False, True, None)
        c.reference = lambda dy, x: c.function(dy.contiguous(), x.contiguous())  # 2.11 misplaces channels-last padding
    else:
        index = c.input(pooled, "int64", s.last, fill=lambda _, dy, x: aten.max_pool2d_with_indices(x, *geometry)[1])
        c.output(c.graph.resample_bwd(dy, "maxpool", window, dims, stride=stride, padding=padding, index=index))
        c.function = lambda dy, x, index: aten.max_pool2d_with_indices_backward(dy, x, *geometry, [1, 1], False, index)
    c.outputs[0].set_stride(x.strides)


def convolution(c, s, group=None):
    """`group` is the number of channels in one."""
    image, taps, stride = s.image(), s.choice([3, 5] if group == 1 else [1, 3, 3]), s.choice([1, 1, 2])
    groups = -(-image[1] // group) if group else 1
    image = (image[0], groups * group if group else image[1], *image[2:])
    weights = (image[1] if group else s.image()[1], image[1] // groups, taps, taps)
    result = (image[0], weights[0], *[(image[2] - 1) // stride + 1] * 2)
    dy, x, w = (c.input(dims, last=s.last) for dims in (result, image, weights))
    window, settings = (
        {"stride": stride, "padding": taps // 2},
        ([stride] * 2, [taps // 2] * 2, [1, 1], False, [0, 0], groups),
    )
    c.operations, direction = 2 * dy.size * w.size // weights[0], s.randrange(3)
    if direction == 2:
        c.output(c.graph.conv_fprop(x, w, **window))
        c.function = lambda _, x, w: torch.convolution(x, w, None, *settings)
    else:
        c.output(
            c.graph.conv_wgrad(dy, x, weights, **window) if direction else c.graph.conv_dgrad(dy, w, image, **window)
        )
        wanted = [direction == 0, direction == 1, False]
        c.function = lambda dy, x, w: aten.convolution_backward(dy, x, w, None, *settings, wanted)[direction]


def depthwise(c, s):
    convolution(c, s, group=1)


def grouped(c, s):
    convolution(c, s, group=s.choice([4, 8, 32]))


def matmul(c, s):
    batch = s.choice([1, 1, 6])
    m, k, n = (s.extent(40, 2400 // math.isqrt(batch), (640, 1536, 2560)) for _ in range(3))
    a, b = c.input((batch, m, k)), c.input((batch, k, n), strides=(k * n, 1, k) if s.last else None)
    c.output(c.graph.matmul(a, b))
    c.function, c.operations = torch.matmul, 2 * batch * m * k * n


def moe(c, s):
    experts, rows = s.choice([4, 16]), s.rows()[0]
    depth, columns = (s.extent(40, 900, (640, 1024)) for _ in range(2))
    starts = [0, *sorted(s.choices(range(rows), k=experts - 1))]
    tokens = c.input((1, rows, depth))
    weights = c.input((experts, depth, columns), strides=(depth * columns, 1, depth) if s.last else None)
    offsets = c.input((experts, 1, 1), "int32", fill=lambda *_: torch.tensor(starts).view(-1, 1, 1))
    c.output(c.graph.moe_grouped_matmul(tokens, weights, offsets))
    c.operations = 2 * rows * depth * columns
    c.function = lambda tokens, weights, _: torch.cat(
        [part @ weight for part, weight in zip(tokens[0].tensor_split(starts[1:]), weights, strict=True)]
    )


def attention(c, s, backward=False):
    dims = (
        s.extent(2, 7, (4, 8)),
        s.extent(4, 11, (8, 20)),
        s.extent(40, 900, (768, 1280)),
        s.choice([32, 64, 80, 128]),
    )
    q, k, v = (c.input(dims) for _ in range(3))
    o, stats = c.graph.sdpa(q, k, v, generate_stats=backward, causal_mask=s.last)
    c.output(o, *(c.graph.sdpa_backward(q, k, v, o, c.input(dims), stats, causal_mask=s.last) if backward else ()))
    c.function = functools.partial(with_gradients, functools.partial(F.scaled_dot_product_attention, is_causal=s.last))
    c.operations = (7 if backward else 2) * (1 if s.last else 2) * math.prod(dims) * dims[2]


def attention_backward(c, s):
    attention(c, s, backward=True)


def indexing(c, s):
    (count, length), extent = s.rows(), s.rows()[0]
    index = c.input((count,), "int64", fill=lambda noise, *_: torch.randint(extent, noise.shape))
    if s.last:
        c.output(c.graph.gather(c.input((extent, length)), index))
        c.function = lambda index, table: table.index_select(0, index)
    else:
        c.output(c.graph.scatter_add(c.input((count, length)), index, 0, (extent, length)))
        c.function = lambda index, rows: rows.new_zeros(extent, length).index_add_(0, index, rows)


def name(family, turn):
    return f"width-{family.__name__.replace('_', '-')}-{turn}-{SIZES[turn % 5]}-{TYPES[turn % 3]}"


def register(survey, family, turn):
    @case(survey, name(family, turn))
    def _(c):
        c.graph = Graph(io_data_type=TYPES[turn % 3])
        family(c, Shapes(name(family, turn), SIZES[turn % 5], last=bool(turn % 2)))


FAMILIES = (
    pointwise,
    transpose,
    reduction,
    batchnorm,
    layernorm,
    rmsnorm,
    dequantize,
    concat,
    pooling,
    pooling_backward,
    convolution,
    depthwise,
    grouped,
    matmul,
    moe,
    attention,
    attention_backward,
    indexing,
)
SURVEYS = {"width": range(15), "unseen": range(200, 230)}  # move `unseen` on once a rule is chosen for one of its cases
for survey, turns in SURVEYS.items():
    for family, turn in itertools.product(FAMILIES, turns):
        register(survey, family, turn)
