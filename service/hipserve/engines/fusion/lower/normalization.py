"""Batch, layer and RMS normalization, both ways."""

from collections.abc import Sequence

from hipserve import graph
from hipserve.engines.fusion.expr import Expr, const, divide
from hipserve.engines.fusion.lower.arithmetic import real_kind, rsqrt
from hipserve.engines.fusion.program import Coordinates, Program
from hipserve.engines.index import axes, variables, volume
from hipserve.graph import Tensor

_RECOMPUTED_EPSILON = 1e-5  # batchnorm's backward node has no field for one


class _Groups:
    """A tensor's elements in the groups that share statistics."""

    def __init__(self, program: Program, node: graph.Node, x: Tensor, normalized: Sequence[int]) -> None:
        self.program, self.kind, self.at = program, real_kind(node), axes(x.dims)
        self.within = [self.at[axis] for axis in normalized]
        self.each = [index for axis, index in enumerate(self.at) if axis not in normalized]
        self.count = volume(variables(self.within))
        self.x = self.read(x, self.at)

    def read(self, tensor: Tensor, along: Coordinates = ()) -> Expr:
        return self.program.read_along(tensor, along).to(self.kind)

    def total(self, value: Expr) -> Expr:
        return self.program.reduce("sum", value, self.at, self.within)

    def average(self, total: Expr) -> Expr:
        return self.program.keep(total * (1 / self.count), self.each)

    def moments(self) -> tuple[Expr, Expr]:
        """The mean and the biased variance."""
        total, spread = self.total(self.x), self.program.reduce("spread", self.x, self.at, self.within)
        return self.program.keep(divide(total, self.count), self.each), divide(spread, self.count)

    def inverse_deviation(self, variance: Expr, epsilon: Expr) -> Expr:
        return self.program.keep(rsqrt(variance + epsilon), self.each)

    def statistics(self, mean: Tensor | None, inverse: Tensor | None, epsilon: Tensor | None) -> tuple[Expr, Expr]:
        """The saved mean and inverse deviation, or the same computed again."""
        if mean and inverse:
            return self.read(mean, self.each), self.read(inverse, self.each)
        own, variance = self.moments()
        return own, self.inverse_deviation(
            variance, self.read(epsilon) if epsilon else const(_RECOMPUTED_EPSILON, self.kind)
        )

    def parameter_gradient(self, tensor: Tensor | None, value: Expr) -> None:
        if tensor:
            self.program.write_along(tensor, self.within, self.program.reduce("sum", value, self.at, self.each))


def _channels(program: Program, node: graph.Node, x: Tensor) -> _Groups:
    return _Groups(program, node, x, [axis for axis in range(len(x.dims)) if axis != 1])


def batchnorm_inference(program: Program, node: graph.BatchnormInference | graph.BatchnormInferenceVarianceExt) -> None:
    groups = _channels(program, node, node.x)
    if isinstance(node, graph.BatchnormInference):
        inverse = groups.read(node.inv_variance, groups.each)
    else:
        inverse = rsqrt(groups.read(node.variance, groups.each) + groups.read(node.epsilon))
    mean, scale, bias = (groups.read(tensor, groups.each) for tensor in (node.mean, node.scale, node.bias))
    program.write(node.y, groups.at, (groups.x - mean) * (scale * inverse) + bias)


def batchnorm(program: Program, node: graph.Batchnorm) -> None:
    groups = _channels(program, node, node.x)
    channel, (mean, variance) = groups.each, groups.moments()
    inverse = groups.inverse_deviation(variance, groups.read(node.epsilon))
    program.write_along(node.mean, channel, mean)
    program.write_along(node.inv_variance, channel, inverse)
    unbiased = variance * (groups.count / max(groups.count - 1, 1))
    for before, after, now in (
        (node.prev_running_mean, node.next_running_mean, mean),
        (node.prev_running_variance, node.next_running_variance, unbiased),
    ):
        if before and node.momentum:
            momentum = groups.read(node.momentum)
            program.write_along(after, channel, (1 - momentum) * groups.read(before, channel) + momentum * now)
    gain = program.keep(groups.read(node.scale, channel) * inverse, channel)
    program.write(node.y, groups.at, (groups.x - mean) * gain + groups.read(node.bias, channel))


def batchnorm_backward(program: Program, node: graph.BatchnormBackward) -> None:
    groups = _channels(program, node, node.x)
    channel, dy = groups.each, groups.read(node.dy, groups.at)
    mean, inverse = groups.statistics(node.mean, node.inv_variance, None)
    centred = groups.x - mean
    dbias, moment = groups.total(dy), groups.total(dy * centred)
    program.write_along(node.dbias, channel, dbias)
    program.write_along(node.dscale, channel, moment * inverse)
    shift, slope = groups.average(dbias), groups.average(moment * inverse * inverse)
    # Pinned, so that the kernel that finishes dscale is the last to read the scale and may update it in place.
    gain = program.keep(groups.read(node.scale, channel) * inverse, channel, is_pinned=True)
    program.write(node.dx, groups.at, (dy - shift - centred * slope) * gain)


def layernorm(program: Program, node: graph.Layernorm) -> None:
    groups = _Groups(program, node, node.x, node.axes)
    mean, inverse = groups.statistics(None, None, node.epsilon)
    program.write_along(node.mean, groups.each, mean)
    program.write_along(node.inv_variance, groups.each, inverse)
    scale, bias = groups.read(node.scale, groups.within), groups.read(node.bias, groups.within)
    program.write(node.y, groups.at, (groups.x - mean) * inverse * scale + bias)


def layernorm_backward(program: Program, node: graph.LayernormBackward) -> None:
    groups = _Groups(program, node, node.x, node.axes)
    mean, inverse = groups.statistics(node.mean, node.inv_variance, node.epsilon)
    normal, dy = (groups.x - mean) * inverse, groups.read(node.dy, groups.at)
    scaled = dy * groups.read(node.scale, groups.within)
    shift, slope = groups.total(scaled), groups.total(scaled * normal)
    program.write(node.dx, groups.at, (scaled - groups.average(shift) - normal * groups.average(slope)) * inverse)
    groups.parameter_gradient(node.dscale, dy * normal)
    groups.parameter_gradient(node.dbias, dy)


def rmsnorm(program: Program, node: graph.RMSNorm) -> None:
    groups = _Groups(program, node, node.x, node.axes)
    inverse = groups.inverse_deviation(
        groups.total(groups.x * groups.x) * (1 / groups.count), groups.read(node.epsilon)
    )
    program.write_along(node.inv_rms, groups.each, inverse)
    y = groups.x * inverse * groups.read(node.scale, groups.within)
    program.write(node.y, groups.at, y + groups.read(node.bias, groups.within) if node.bias else y)


def rmsnorm_backward(program: Program, node: graph.RMSNormBackward) -> None:
    groups = _Groups(program, node, node.x, node.axes)
    inverse, dy = groups.read(node.inv_rms, groups.each), groups.read(node.dy, groups.at)
    normal, scaled = groups.x * inverse, dy * groups.read(node.scale, groups.within)
    program.write(node.dx, groups.at, (scaled - normal * groups.average(groups.total(scaled * normal))) * inverse)
    groups.parameter_gradient(node.dscale, dy * normal)
    groups.parameter_gradient(node.dbias, dy)
