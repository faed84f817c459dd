"""A graph under construction, with the dice that shape it."""

import numpy as np

from hipserve.graph import DataType, Graph
from hipserve.verify import random_inputs

FLOATS = ["float32", "float32", "float16", "bfloat16", "float64"]


class Case:
    def __init__(self, seed, data_type=None, types=FLOATS):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        drawn = self.pick(types)
        self.data_type = DataType.of(data_type or drawn)
        self.wide = DataType.DOUBLE if self.data_type is DataType.DOUBLE else DataType.FLOAT
        self.graph = Graph(io_data_type=self.data_type, compute_data_type=self.wide)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def turn(self, options):
        return options[self.seed % len(options)]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def dims(self, rank, low=1, high=7):
        return tuple(self.between(low, high) for _ in range(rank))

    def strides(self, dims, broadcast=False):
        """Row-major, channels last, or any order of axes with gaps; for an input, now and then a stride of 0."""
        rank, kind = len(dims), self.pick(["rows", "rows", "channels", "any"])
        order = list(range(rank))
        if kind == "channels" and rank > 1:
            order = [0, *order[2:], 1] if rank > 2 else [1, 0]
        elif kind == "any":
            order = self.rng.permutation(rank)
        strides, step = [0] * rank, 1
        for axis in reversed(order):
            strides[axis] = step + (kind == "any" and self.chance(0.3)) * self.between(1, 3)
            step = strides[axis] * dims[axis]
        if broadcast and rank and self.chance(0.05):
            strides[self.rng.integers(rank)] = 0
        return strides

    def input(self, name, dims, data_type=None, broadcast=True):
        return self.graph.tensor(name, dims, self.strides(dims, broadcast), data_type)

    def index(self, name, dims, data_type="int32"):
        return self.input(name, dims, data_type, broadcast=False)

    def scalar(self, name, value):
        """Baked, passed at run time, or an ordinary tensor."""
        if self.chance():
            return self.graph.scalar(value, self.wide, name)
        return self.graph.tensor(name, (1,), data_type=self.wide, is_pass_by_value=self.chance())

    def output(self, name, tensor, data_type=None):
        if tensor:
            tensor.set_name(name).set_output().set_stride(self.strides(tensor.dims))
            return tensor.set_data_type(data_type) if data_type else tensor

    def finish(self, **fixed):
        """The graph and its inputs, of which `fixed` gives some."""
        return self.graph, random_inputs(self.graph.validate(), self.seed, fixed)
