"""Work that is bound by memory."""

import torch
import torch.nn.functional as F

from benchmarks.kernels.case import case

VOLUME, ROWS, IMAGES = (8, 512, 4, 28, 28), (16384, 4096), (128, 256, 56, 56)
CHANNELS = (1, 256, 1, 1)


def pooling(name, dims, data_type, last, mode, function, window, stride, padding):
    @case("memory", name)
    def _(c):
        x = c.input(dims, data_type, last)
        c.output(c.graph.resample_fwd(x, mode, window, stride=stride, padding=padding)[0], data_type=data_type)
        c.function = lambda x: function(x, window, stride, padding)


pooling("maxpool3d-k3", VOLUME, "float32", False, "maxpool", F.max_pool3d, 3, 1, 1)
pooling("maxpool3d-k2-ndhwc", VOLUME, "float32", True, "maxpool", F.max_pool3d, 2, 2, 0)
pooling("avgpool3d-k3", VOLUME, "float32", False, "avgpool_include_padding", F.avg_pool3d, 3, 1, 1)
pooling("maxpool2d", (128, 64, 112, 112), "bfloat16", True, "maxpool", F.max_pool2d, 3, 2, 1)


@case("memory")
def maxpool3d_bwd(c):
    def winners(_, *earlier):
        return F.max_pool3d(torch.randn(VOLUME, device=earlier[0].device), 3, 2, 1, return_indices=True)[1]

    dy, index = c.input((8, 512, 2, 14, 14), "float32"), c.input((8, 512, 2, 14, 14), "int64", fill=winners)
    c.output(c.graph.resample_bwd(dy, "maxpool", 3, VOLUME, stride=2, padding=1, index=index), data_type="float32")
    c.function = lambda dy, index: torch.ops.aten.max_pool3d_with_indices_backward(
        dy, dy.new_empty(VOLUME), [3] * 3, [2] * 3, [1] * 3, [1] * 3, False, index
    )


@case("memory")
def sum_rows(c):
    c.output(c.graph.reduction(c.input(ROWS), "add", axes=[1]))
    c.function = lambda x: x.sum(1, keepdim=True)


@case("memory")
def norm2_channels(c):
    c.output(c.graph.reduction(c.input(IMAGES, last=True), "norm2", axes=[0, 2, 3]))
    c.function = lambda x: torch.linalg.vector_norm(x, dim=(0, 2, 3), keepdim=True)


@case("memory")
def softmax(c):
    g, x = c.graph, c.input((4096, 32000))
    weights = g.exp(g.sub(x, g.reduction(x, "max", axes=[1])))
    c.output(g.div(weights, g.reduction(weights, "add", axes=[1])))
    c.function = lambda x: x.softmax(1)


@case("memory")
def bias_gelu_add(c):
    g, x, bias, skip = c.graph, c.input(ROWS), c.input(ROWS[1:]), c.input(ROWS)
    c.output(g.add(g.gelu(g.add(x, bias)), skip))
    c.function = lambda x, bias, skip: F.gelu(x + bias) + skip


@case("memory")
def adam(c):
    g = c.graph
    w, gradient, m = (c.input((2**25,), "float32") for _ in range(3))
    v = c.input((2**25,), "float32", fill=lambda noise, *_: noise.square() + 0.1)
    m = g.add(g.mul(m, 0.9), g.mul(gradient, 0.1))
    v = g.add(g.mul(v, 0.999), g.mul(g.mul(gradient, gradient), 0.001))
    c.output(g.sub(w, g.div(g.mul(m, 0.01), g.add(g.sqrt(v), 1e-8))), m, v, data_type="float32")

    def update(w, gradient, m, v):
        m, v = m * 0.9 + gradient * 0.1, v * 0.999 + gradient * gradient * 0.001
        return w - m * 0.01 / (v.sqrt() + 1e-8), m, v

    c.function = update


@case("memory")
def batchnorm_relu(c):
    x, scale, bias = c.input(IMAGES, last=True), c.input(CHANNELS, "float32"), c.input(CHANNELS, "float32")
    y, mean, inverse, _, _ = c.graph.batchnorm(x, scale, bias)
    c.output(c.graph.relu(y), mean, inverse)
    c.extra_bytes = x.nbytes

    def forward(x, scale, bias):
        y, mean, inverse = torch.native_batch_norm(x, scale.ravel(), bias.ravel(), None, None, True, 0.1, 1e-5)
        return y.relu(), mean, inverse

    c.function = forward


@case("memory")
def batchnorm_bwd(c):
    dy, x = c.input(IMAGES, last=True), c.input(IMAGES, last=True)
    scale, mean, inverse = (c.input(CHANNELS, "float32") for _ in range(3))
    c.output(*c.graph.batchnorm_backward(dy, x, scale, mean=mean, inv_variance=inverse))
    c.extra_bytes = dy.nbytes + x.nbytes
    c.function = lambda dy, x, scale, mean, inverse: torch.ops.aten.native_batch_norm_backward(
        dy, x, scale.ravel(), None, None, mean.ravel(), inverse.ravel(), True, 1e-5, [True] * 3
    )


@case("memory")
def add_rmsnorm(c):
    x, skip, scale = c.input(ROWS), c.input(ROWS), c.input((1, ROWS[1]))
    total = c.graph.add(x, skip)
    c.output(total, c.graph.rmsnorm(total, scale)[0])
    c.function = lambda x, skip, scale: (total := x + skip, F.rms_norm(total, ROWS[1:], scale[0], 1e-5))


@case("memory")
def layernorm_bwd(c):
    dy, x, scale = c.input(ROWS), c.input(ROWS), c.input(ROWS[1:])
    mean, inverse = (c.input((ROWS[0], 1), "float32") for _ in range(2))
    c.output(*c.graph.layernorm_backward(dy, x, scale, mean=mean, inv_variance=inverse))
    c.function = lambda dy, x, scale, mean, inverse: torch.ops.aten.native_layer_norm_backward(
        dy, x, ROWS[1:], mean, inverse, scale, scale, [True] * 3
    )


@case("memory")
def quantize_mxfp8(c):
    c.output(*c.graph.block_scale_quantize(c.input(ROWS), 32))

    def quantize(x):
        blocks = x.float().view(ROWS[0], -1, 32)
        exponent = ((blocks.abs().amax(2, keepdim=True) / 448).view(torch.int32) + (2**23 - 1)) >> 23
        scaled = blocks / (exponent << 23).view(torch.float32)
        return scaled.to(torch.float8_e4m3fn).view(ROWS), exponent.to(torch.uint8)

    c.function = quantize
