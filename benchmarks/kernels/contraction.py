"""Matrix products and convolutions."""

import itertools
import math

import torch
import torch.nn.functional as F

from benchmarks.kernels.case import case


def matmul(family, name, m, k, n, transposed=""):
    """`transposed` holds "a", "b" or both."""

    @case(family, name)
    def _(c):
        a = c.input((m, k), strides=(1, m) if "a" in transposed else None)
        c.output(c.graph.matmul(a, c.input((k, n), strides=(1, k) if "b" in transposed else None)))
        c.function, c.operations = torch.matmul, 2 * m * k * n


def convolution(family, name, image, filters, taps, stride=1, groups=1, last=True, direction="fprop"):
    rank, padding = len(image) - 2, taps // 2 * (taps != stride)
    weights = (filters, image[1] // groups, *[taps] * rank)
    result = (image[0], filters, *((extent + 2 * padding - taps) // stride + 1 for extent in image[2:]))
    window = {"stride": stride, "padding": padding}
    settings = [stride] * rank, [padding] * rank, [1] * rank, False, [0] * rank, groups

    def gradient(dy, x, w, wanted):
        return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, [wanted == 0, wanted == 1, False])[wanted]

    def like(model, dims):
        return torch.empty(dims, dtype=model.dtype, device=model.device, memory_format=torch.channels_last)

    @case(family, name)
    def _(c):
        c.operations = 2 * math.prod(result) * math.prod(weights[1:])
        if direction == "fprop":
            c.output(c.graph.conv_fprop(c.input(image, last=last), c.input(weights, last=last), **window))
            c.function = lambda x, w: torch.convolution(x, w, None, *settings)
        elif direction == "dgrad":
            c.output(c.graph.conv_dgrad(c.input(result, last=last), c.input(weights, last=last), image, **window))
            c.function = lambda dy, w: gradient(dy, like(dy, image), w, 0)
        else:
            c.output(c.graph.conv_wgrad(c.input(result, last=last), c.input(image, last=last), weights, **window))
            c.function = lambda dy, x: gradient(dy, x, like(dy, weights), 1)


matmul("contraction", "matmul", 4096, 4096, 4096)
matmul("contraction", "matmul-skinny", 16, 8192, 8192, "b")
convolution("contraction", "conv3x3", (128, 128, 28, 28), 128, 3)
convolution("contraction", "conv3x3-dgrad", (128, 128, 28, 28), 128, 3, direction="dgrad")
convolution("contraction", "conv3x3-wgrad", (128, 128, 28, 28), 128, 3, direction="wgrad")
convolution("contraction", "conv3x3-nchw", (128, 128, 28, 28), 128, 3, last=False)
convolution("contraction", "conv-stem", (128, 3, 224, 224), 64, 7, stride=2)
convolution("contraction", "conv-depthwise", (128, 144, 56, 56), 144, 3, groups=144)
convolution("contraction", "conv3d", (2, 64, 32, 64, 64), 64, 3)


@case("contraction")
def matmul_bias_gelu(c):
    g, x, w, bias = c.graph, c.input((8192, 1024)), c.input((1024, 4096), strides=(1, 1024)), c.input((4096,))
    c.output(g.gelu(g.add(g.matmul(x, w), bias)))
    c.function, c.operations = lambda x, w, bias: F.gelu(torch.addmm(bias, x, w)), 2 * 8192 * 1024 * 4096


@case("contraction")
def conv1x1_bias_add_relu(c):
    g, x, w = c.graph, c.input((128, 64, 56, 56), last=True), c.input((256, 64, 1, 1), last=True)
    bias, skip = c.input((1, 256, 1, 1)), c.input((128, 256, 56, 56), last=True)
    c.output(g.relu(g.add(g.add(g.conv_fprop(x, w), bias), skip)))
    c.function, c.operations = lambda x, w, bias, skip: (F.conv2d(x, w, bias.ravel()) + skip).relu(), 2 * skip.size * 64


@case("contraction")
def moe(c):
    ends = list(itertools.accumulate([4100, 0, 900, 2500, 3001, 1024, 3500, 1359]))
    starts = [0, *ends[:-1]]
    tokens, experts = c.input((1, 16384, 2048)), c.input((8, 2048, 4096))
    offsets = c.input((8, 1, 1), "int32", fill=lambda noise, *_: torch.tensor(starts).view(8, 1, 1))
    c.output(c.graph.moe_grouped_matmul(tokens, experts, offsets))
    c.operations, c.extra_bytes = 2 * 16384 * 2048 * 4096, -experts.nbytes // 8

    def each_expert(tokens, experts, _):
        result = tokens.new_empty(16384, 4096)
        for expert, start, end in zip(experts, starts, ends, strict=True):
            torch.mm(tokens[0, start:end], expert, out=result[start:end])
        return result

    def grouped(tokens, experts, offsets):
        return torch._grouped_mm(tokens[0], experts, F.pad(offsets.ravel()[1:], (0, 1), value=16384))

    c.function, c.reference, c.peers = grouped, each_expert, {"eager-loop": each_expert}


@case("example")
def conv3x3_bias_relu(c):
    g, x, w = c.graph, c.input((128, 128, 28, 28), last=True), c.input((128, 128, 3, 3), last=True)
    c.output(g.relu(g.add(g.conv_fprop(x, w, padding=1), c.input((1, 128, 1, 1)))))
    c.function, c.operations = lambda x, w, bias: F.conv2d(x, w, bias.ravel(), padding=1).relu(), 2 * x.size * 128 * 9
