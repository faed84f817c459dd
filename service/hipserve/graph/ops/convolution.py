"""Convolution and its gradients."""

from hipserve.graph.enums import ConvMode
from hipserve.graph.node import Output
from hipserve.graph.ops.window import Windowed
from hipserve.graph.tensor import Dims, Tensor


class Convolution(Windowed):
    dilation: Dims
    conv_mode: ConvMode = ConvMode.CROSS_CORRELATION

    @property
    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors with the shapes of the forward pass's x, w and y."""
        raise NotImplementedError

    @property
    def groups(self) -> int:
        x, w, _ = self.forward
        return x.dims[1] // w.dims[1]

    def agree(self, first: Tensor, second: Tensor) -> None:
        self.has_entries("dilation", self.spatial_rank(first), 1)
        self.has_rank(second, len(first.dims), len(first.dims))

    def reach(self, w: Tensor) -> list[int]:
        return [d * (taps - 1) + 1 for taps, d in zip(w.dims[2:], self.dilation, strict=True)]

    def result_dims(self) -> Dims:
        x, w, _ = self.forward
        self.agree(x, w)
        if x.dims[1] % w.dims[1]:
            raise self.wrong_dims(w, f"its axis 1 must divide the {x.dims[1]} channels of {x}")
        if w.dims[0] % self.groups:
            raise self.wrong_dims(w, f"its axis 0 must be a multiple of the {self.groups} groups")
        return (x.dims[0], w.dims[0], *self.positions(x, self.reach(w)))

    def check(self) -> None:
        self.is_set("conv_mode")


class ConvolutionFwd(Convolution, wire="ConvolutionFwdAttributes"):
    """`x` [N, C, ...] and `w` [K, C / groups, ...] give `y` [N, K, ...], over one to three spatial axes."""

    op = "conv_fprop"

    x: Tensor
    w: Tensor
    y: Output

    @property
    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.w, self.y

    def infer(self) -> None:
        self.produces(self.y, self.result_dims(), like=self.x)


class ConvolutionBwd(Convolution, wire="ConvolutionBwdAttributes"):
    """The gradient of a convolution's input. Unless set, `dx` has one group and the smallest dims that fit."""

    op = "conv_dgrad"

    dy: Tensor
    w: Tensor
    dx: Output

    @property
    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.dx, self.w, self.dy

    def infer(self) -> None:
        self.agree(self.dy, self.w)
        image = self.smallest_image(self.dy, self.reach(self.w))
        self.suggests(self.dx, (self.dy.dims[0], self.w.dims[1], *image), self.dy)
        self.has_dims(self.dy, self.result_dims())


class ConvolutionWrw(Convolution, wire="ConvolutionWrwAttributes"):
    """The gradient of a convolution's weights. Unless set, `dw` has one group and the largest dims that fit."""

    op = "conv_wgrad"

    x: Tensor
    dy: Tensor
    dw: Output

    @property
    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.dw, self.dy

    def infer(self) -> None:
        self.agree(self.x, self.dy)
        axes = zip(self.padded(self.x), self.dy.dims[2:], self.stride, self.dilation, strict=True)
        taps = (max(1, (n - (out - 1) * s - 1) // d + 1) for n, out, s, d in axes)
        self.suggests(self.dw, (self.dy.dims[1], self.x.dims[1], *taps), self.x)
        self.has_dims(self.dy, self.result_dims())
