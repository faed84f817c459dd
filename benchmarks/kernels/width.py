"""Every node family on seeded shapes that nothing was tuned for, in both layouts and three types."""

import math
import random

import torch
import torch.nn.functional as F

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


def pooling(c, s):
    x, (window, stride) = c.input(s.image(), last=s.last), s.choice([(2, 2), (3, 1), (3, 2), (5, 1)])
    mode, function = s.choice([("maxpool", F.max_pool2d), ("avgpool_include_padding", F.avg_pool2d)])
    c.output(c.graph.resample_fwd(x, mode, window, stride=stride, padding=(window - 1) // 2)[0])
    c.function = lambda x: function(x, window, stride, (window - 1) // 2)


def convolution(c, s, depthwise=False):
    image, taps, stride = s.image(), s.choice([3, 5] if depthwise else [1, 3, 3]), s.choice([1, 1, 2])
    groups = image[1] if depthwise else 1
    weights = (groups if depthwise else s.image()[1], image[1] // groups, taps, taps)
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
    convolution(c, s, depthwise=True)


def matmul(c, s):
    batch = s.choice([1, 1, 6])
    m, k, n = (s.extent(40, 2400 // math.isqrt(batch), (640, 1536, 2560)) for _ in range(3))
    a, b = c.input((batch, m, k)), c.input((batch, k, n), strides=(k * n, 1, k) if s.last else None)
    c.output(c.graph.matmul(a, b))
    c.function, c.operations = torch.matmul, 2 * batch * m * k * n


def attention(c, s):
    dims = (
        s.extent(2, 7, (4, 8)),
        s.extent(4, 11, (8, 20)),
        s.extent(40, 900, (768, 1280)),
        s.choice([32, 64, 80, 128]),
    )
    c.output(c.graph.sdpa(c.input(dims), c.input(dims), c.input(dims), causal_mask=s.last)[0])
    c.function = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=s.last)
    c.operations = (2 if s.last else 4) * math.prod(dims) * dims[2]


def indexing(c, s):
    (count, length), extent = s.rows(), s.rows()[0]
    index = c.input((count,), "int64", fill=lambda noise, *_: torch.randint(extent, noise.shape))
    if s.last:
        c.output(c.graph.gather(c.input((extent, length)), index))
        c.function = lambda index, table: table.index_select(0, index)
    else:
        c.output(c.graph.scatter_add(c.input((count, length)), index, 0, (extent, length)))
        c.function = lambda index, rows: rows.new_zeros(extent, length).index_add_(0, index, rows)


def register(family, turn):
    size, data_type, last = SIZES[turn % 5], TYPES[turn % 3], bool(turn % 2)
    name = f"width-{family.__name__}-{turn}-{size}-{data_type}"

    @case("width", name)
    def _(c):
        c.graph = Graph(io_data_type=data_type)
        family(c, Shapes(name, size, last))


FAMILIES = (
    pointwise,
    transpose,
    reduction,
    batchnorm,
    layernorm,
    pooling,
    convolution,
    depthwise,
    matmul,
    attention,
    indexing,
)
for family in FAMILIES:
    for turn in range(15):
        register(family, turn)
