"""Random graphs of many nodes, whose tensors meet again through views, broadcasts and reductions."""

import math

from hipserve.graph import row_major
from tests.cases.case import Case

UNARY = ["relu", "tanh", "sigmoid", "gelu", "neg", "abs", "identity", "swish"]
BINARY = ["add", "sub", "mul", "max", "min", "add"]


class Dag(Case):
    def __init__(self, seed, data_type, elements, products):
        super().__init__(seed, data_type, ["float32", "float32", "bfloat16", "float16"])
        self.count = 0
        rank = self.between(2, 4)
        dims = [self.pick([1, 2, 3, 4, 6, 8, 12]) for _ in range(rank)]
        axis = self.between(0, rank - 1)
        dims[axis] *= max(elements // math.prod(dims), 1)
        self.limit = 4 * math.prod(dims)
        self.live = [self.fresh(dims)]
        self.moves = [self.unary, self.binary, self.binary, self.broadcast, self.reduce, self.reshape, self.transpose]
        self.moves += [self.slice, self.layernorm, self.batchnorm, self.pool, self.concat]
        self.moves += [self.matmul, self.convolve] * products

    def fresh(self, dims):
        self.count += 1
        return self.input(f"in{self.count}", dims, broadcast=False)

    def grow(self):
        x = self.live[-1] if self.chance(0.6) else self.pick(self.live)
        if y := self.pick(self.moves)(x):
            self.live.append(y if y.data_type == x.data_type and self.chance() else self.retyped(y))

    def retyped(self, y):
        return self.graph.identity(y).set_data_type(self.pick([self.data_type, "float32"]))

    def unary(self, x):
        return getattr(self.graph, self.pick(UNARY))(x)

    def binary(self, x):
        def fits(other):
            pairs = zip(reversed(other.dims), reversed(x.dims), strict=False)
            return other is not x and len(other.dims) <= len(x.dims) and all(a in (1, b) for a, b in pairs)

        partners = [other for other in self.live if fits(other)]
        other = self.pick(partners) if partners and self.chance(0.8) else self.fresh(x.dims)
        operation = self.pick(BINARY)
        return getattr(self.graph, operation)(x, self.graph.tanh(other) if operation == "mul" else other)

    def broadcast(self, x):
        return self.graph.add(x, self.fresh([extent if self.chance() else 1 for extent in x.dims]))

    def reduce(self, x):
        axes = [axis for axis, extent in enumerate(x.dims) if extent > 1 and self.chance()]
        return axes and self.graph.reduction(x, self.pick(["avg", "max", "amax", "avg"]), axes=axes)

    def reshape(self, x):
        dims, left = [], x.size
        for _ in range(self.between(1, 3)):
            dims.append(self.pick([each for each in range(1, 17) if left % each == 0]))
            left //= dims[-1]
        dims.insert(self.between(0, len(dims)), left)
        return self.graph.view(x, dims)

    def transpose(self, x):
        order, strides = self.rng.permutation(len(x.dims)), row_major(x.dims)
        return self.graph.view(x, [x.dims[axis] for axis in order], [strides[axis] for axis in order])

    def slice(self, x):
        axis, dims, strides = self.between(0, len(x.dims) - 1), list(x.dims), row_major(x.dims)
        start = self.between(0, dims[axis] // 2)
        dims[axis] = self.between(max((dims[axis] - start) // 2, 1), dims[axis] - start)
        return self.graph.view(x, dims, strides, start * strides[axis])

    def layernorm(self, x):
        # A large epsilon keeps a nearly constant row from magnifying rounding errors.
        return self.graph.layernorm(x, self.fresh(x.dims[-1:]), self.fresh(x.dims[-1:]), 1.0)[0]

    def batchnorm(self, x):
        channels = [extent if axis == 1 else 1 for axis, extent in enumerate(x.dims)]
        if self.chance():
            return self.graph.batchnorm(x, self.fresh(channels), self.fresh(channels), 1.0)[0]
        saved = {"mean": self.fresh(channels), "inv_variance": self.graph.sigmoid(self.fresh(channels))}
        return self.graph.batchnorm_backward(x, self.graph.tanh(self.fresh(x.dims)), self.fresh(channels), **saved)[0]

    def pool(self, x):
        mode = self.pick(["maxpool", "avgpool_exclude_padding"])
        return len(x.dims) > 2 and self.graph.resample_fwd(x, mode, 3, stride=self.between(1, 2), padding=1)[0]

    def concat(self, x):
        return x.size < self.limit and self.graph.concat([x, self.unary(x)], self.between(0, len(x.dims) - 1))

    def scaled(self, dims, terms):
        return self.graph.mul(self.fresh(dims), terms**-0.5).set_data_type(self.data_type)

    def matmul(self, x):
        columns = self.pick([4, 16, 24])
        fits = x.size // x.dims[-1] * columns <= self.limit
        return fits and self.graph.matmul(x, self.scaled([*(1 for _ in x.dims[2:]), x.dims[-1], columns], x.dims[-1]))

    def convolve(self, x):
        taps, filters = [self.pick([1, 3])] * (len(x.dims) - 2), self.pick([4, 16])
        if not taps or x.size // x.dims[1] * filters > self.limit:
            return None
        w = self.scaled([filters, x.dims[1], *taps], x.dims[1] * math.prod(taps))
        return self.graph.conv_fprop(x, w, padding=taps[0] // 2, stride=self.between(1, 2))


def dag(seed, data_type=None, elements=200, products=True):
    case = Dag(seed, data_type, elements, products)
    size = case.between(4, 14)
    while len(case.live) < size:
        case.grow()
    read = {tensor for node in case.graph.nodes for tensor in node.inputs}
    for position, tensor in enumerate(case.live[1:]):
        if tensor not in read or case.chance(0.15):
            case.output(f"out{position}", tensor)
    return case.finish()
