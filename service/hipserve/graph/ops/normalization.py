"""Layer and RMS normalization, over trailing axes."""

from hipserve.graph.enums import NormFwdPhase
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Dims, Tensor


class Normalization(Node):
    def check(self) -> None:
        self.are_floats(*self.outputs)


class LayerNormalization(Normalization):
    """Parameters may have leading 1s, and statistics trailing 1s."""

    def shapes(self, x: Tensor, count: int) -> tuple[list[Dims], list[Dims]]:
        """The dims allowed for parameters, and those for statistics, each with the rank of `x` first."""
        self.has_rank(x, 1)
        self.in_range("normalized_dim_count", 1, len(x.dims))
        leading, normalized = x.dims[:-count], x.dims[-count:]
        parameters = [(1,) * ones + normalized for ones in range(len(leading), -1, -1)]
        return parameters, [leading + (1,) * ones for ones in range(count, -1, -1)]


class Layernorm(LayerNormalization, wire="LayernormAttributes"):
    """Normalizes the last `normalized_dim_count` axes. `inv_variance` is the reciprocal standard deviation."""

    op = "layernorm"

    x: Tensor
    scale: Tensor
    bias: Tensor
    epsilon: Tensor
    y: Output
    normalized_dim_count: int
    mean: Output | None = None
    inv_variance: Output | None = None
    forward_phase: NormFwdPhase = NormFwdPhase.NOT_SET

    @property
    def axes(self) -> tuple[int, ...]:
        return _last(self.x, self.normalized_dim_count)

    def infer(self) -> None:
        parameters, statistics = self.shapes(self.x, self.normalized_dim_count)
        self.has_dims(self.scale, *parameters)
        self.has_dims(self.bias, *parameters)
        self.are_scalars(self.epsilon)
        self.produces(self.y, self.x.dims, like=self.x)
        for statistic in (self.mean, self.inv_variance):
            self.produces(statistic, *statistics, data_type=self.statistics_type)


class LayernormBackward(LayerNormalization, wire="LayernormBackwardAttributes"):
    """The gradients of `layernorm`. It takes both saved statistics, or `epsilon` to compute them."""

    op = "layernorm_backward"

    dy: Tensor
    x: Tensor
    scale: Tensor
    mean: Tensor | None = None
    inv_variance: Tensor | None = None
    epsilon: Tensor | None = None
    dx: Output
    dscale: Output
    dbias: Output
    normalized_dim_count: int

    @property
    def axes(self) -> tuple[int, ...]:
        return _last(self.x, self.normalized_dim_count)

    def infer(self) -> None:
        parameters, statistics = self.shapes(self.x, self.normalized_dim_count)
        self.has_dims(self.dy, self.x.dims)
        self.has_dims(self.scale, *parameters)
        self.has_dims(self.mean, *statistics)
        self.has_dims(self.inv_variance, *statistics)
        self.are_scalars(self.epsilon)
        self.produces(self.dx, self.x.dims, like=self.x)
        for gradient in (self.dscale, self.dbias):
            self.suggests(gradient, self.scale.dims, self.scale, self.scale.data_type)
            self.has_dims(gradient, *parameters)

    def check(self) -> None:
        super().check()
        self.together("mean", "inv_variance")
        if not self.mean:
            self.needs("computing the statistics again", "epsilon")


class RMSNormalization(Normalization):
    def statistics_dims(self, x: Tensor, scale: Tensor) -> Dims:
        self.has_rank(x, 2)
        self.has_rank(scale, len(x.dims), len(x.dims))
        count = _shared_tail(x, scale)
        if not count or set(scale.dims[:-count]) != {1}:
            raise self.wrong_dims(scale, f"it needs one or more 1s, then the last extents of {list(x.dims)}")
        return x.dims[:-count] + (1,) * count


class RMSNorm(RMSNormalization, wire="RMSNormAttributes"):
    """Normalizes the trailing axes on which `scale` and `x` agree, never axis 0, by their root mean square."""

    op = "rmsnorm"

    x: Tensor
    scale: Tensor
    epsilon: Tensor
    y: Output
    bias: Tensor | None = None
    inv_rms: Output | None = None
    forward_phase: NormFwdPhase = NormFwdPhase.NOT_SET

    @property
    def axes(self) -> tuple[int, ...]:
        return _last(self.x, _shared_tail(self.x, self.scale))

    def infer(self) -> None:
        statistics = self.statistics_dims(self.x, self.scale)
        self.has_dims(self.bias, self.scale.dims)
        self.are_scalars(self.epsilon)
        self.produces(self.y, self.x.dims, like=self.x)
        self.produces(self.inv_rms, statistics, data_type=self.statistics_type)


class RMSNormBackward(RMSNormalization, wire="RMSNormBackwardAttributes"):
    """The gradients of `rmsnorm`."""

    op = "rmsnorm_backward"

    dy: Tensor
    x: Tensor
    scale: Tensor
    inv_rms: Tensor
    dx: Output
    dscale: Output
    dbias: Output | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return _last(self.x, _shared_tail(self.x, self.scale))

    def infer(self) -> None:
        self.has_dims(self.inv_rms, self.statistics_dims(self.x, self.scale))
        self.has_dims(self.dy, self.x.dims)
        self.produces(self.dx, self.x.dims, like=self.x)
        for gradient in (self.dscale, self.dbias):
            self.produces(gradient, self.scale.dims, like=self.scale, data_type=self.scale.data_type)


def _last(x: Tensor, count: int) -> tuple[int, ...]:
    return tuple(range(len(x.dims) - count, len(x.dims)))


def _shared_tail(x: Tensor, scale: Tensor) -> int:
    most = len(x.dims) - 1
    return next((count for count in range(most) if x.dims[-1 - count] != scale.dims[-1 - count]), most)
