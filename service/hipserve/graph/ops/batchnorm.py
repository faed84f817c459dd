"""Batch normalization. Statistics are for each channel, axis 1."""

from hipserve.errors import InvalidGraph
from hipserve.graph.node import Output
from hipserve.graph.ops.normalization import Normalization
from hipserve.graph.tensor import Dims, Tensor


class ChannelNormalization(Normalization):
    def per_channel(self, x: Tensor, *tensors: Tensor | None) -> Dims:
        self.has_rank(x, 2)
        dims = tuple(extent if axis == 1 else 1 for axis, extent in enumerate(x.dims))
        for tensor in tensors:
            self.has_dims(tensor, dims)
        return dims


def _on_one_device(peer_stats: tuple[Tensor, ...]) -> None:
    if peer_stats:
        raise InvalidGraph(f"peer_stats names {peer_stats[0]}, but devices do not share statistics; leave it empty")


class BatchnormInference(ChannelNormalization, wire="BatchnormInferenceAttributes"):
    """`scale * (x - mean) * inv_variance + bias`, with parameters of dims [1, C, 1, ...]."""

    op = "batchnorm_inference"

    x: Tensor
    mean: Tensor
    inv_variance: Tensor
    scale: Tensor
    bias: Tensor
    y: Output

    def infer(self) -> None:
        self.per_channel(self.x, self.mean, self.inv_variance, self.scale, self.bias)
        self.produces(self.y, self.x.dims, like=self.x)


class BatchnormInferenceVarianceExt(ChannelNormalization, wire="BatchnormInferenceAttributesVarianceExt"):
    """`scale * (x - mean) / sqrt(variance + epsilon) + bias`."""

    op = "batchnorm_inference_variance_ext"

    x: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    bias: Tensor
    y: Output
    epsilon: Tensor

    def infer(self) -> None:
        self.per_channel(self.x, self.mean, self.variance, self.scale, self.bias)
        self.are_scalars(self.epsilon)
        self.produces(self.y, self.x.dims, like=self.x)


class Batchnorm(ChannelNormalization, wire="BatchnormAttributes"):
    """Normalizes by the batch's statistics. The four running statistics come together, with `momentum`."""

    op = "batchnorm"

    x: Tensor
    scale: Tensor
    bias: Tensor
    epsilon: Tensor
    peer_stats: tuple[Tensor, ...] = ()
    prev_running_mean: Tensor | None = None
    prev_running_variance: Tensor | None = None
    momentum: Tensor | None = None
    y: Output
    mean: Output | None = None
    inv_variance: Output | None = None
    next_running_mean: Output | None = None
    next_running_variance: Output | None = None

    def infer(self) -> None:
        dims = self.per_channel(self.x, self.scale, self.bias, self.prev_running_mean, self.prev_running_variance)
        self.are_scalars(self.epsilon, self.momentum)
        self.produces(self.y, self.x.dims, like=self.x)
        for statistic in (self.mean, self.inv_variance, self.next_running_mean, self.next_running_variance):
            self.produces(statistic, dims, data_type=self.statistics_type)

    def check(self) -> None:
        _on_one_device(self.peer_stats)
        super().check()
        self.together("prev_running_mean", "prev_running_variance", "next_running_mean", "next_running_variance")
        if self.next_running_mean:
            self.needs("next_running_mean", "momentum")


class BatchnormBackward(ChannelNormalization, wire="BatchnormBackwardAttributes"):
    """The gradients of `batchnorm`. With no saved statistics, it computes them with epsilon 1e-5."""

    op = "batchnorm_backward"

    dy: Tensor
    x: Tensor
    mean: Tensor | None = None
    inv_variance: Tensor | None = None
    scale: Tensor
    peer_stats: tuple[Tensor, ...] = ()
    dx: Output
    dscale: Output
    dbias: Output

    def infer(self) -> None:
        dims = self.per_channel(self.x, self.scale, self.mean, self.inv_variance)
        self.has_dims(self.dy, self.x.dims)
        self.produces(self.dx, self.x.dims, like=self.x)
        for gradient in (self.dscale, self.dbias):
            self.produces(gradient, dims, data_type=self.scale.data_type)

    def check(self) -> None:
        _on_one_device(self.peer_stats)
        super().check()
        self.together("mean", "inv_variance")
