"""The sliding window that convolution and pooling share."""

from collections.abc import Sequence

from hipserve.graph.node import Node
from hipserve.graph.tensor import Dims, Tensor

_MAX_PADDING = 2**29  # so that positions in a small padded image fit 32 bits


class Windowed(Node):
    """Inputs are [N, C, spatial...], with one to three spatial axes."""

    pre_padding: Dims
    post_padding: Dims
    stride: Dims

    def spatial_rank(self, image: Tensor) -> int:
        self.has_rank(image, 3, 5)
        count = len(image.dims) - 2
        self.has_entries("pre_padding", count, 0, _MAX_PADDING)
        self.has_entries("post_padding", count, 0, _MAX_PADDING)
        self.has_entries("stride", count, 1)
        return count

    def padded(self, image: Tensor) -> list[int]:
        return [sum(parts) for parts in zip(image.dims[2:], self.pre_padding, self.post_padding, strict=True)]

    def positions(self, image: Tensor, reach: Sequence[int]) -> Dims:
        """How many windows that cover `reach` elements fit along each spatial axis."""
        padded = self.padded(image)
        counts = tuple((n - r) // s + 1 for n, r, s in zip(padded, reach, self.stride, strict=True))
        if min(counts) < 1:
            raise self.wrong_dims(image, f"padded to {padded}, it must hold a window that covers {list(reach)}")
        return counts

    def smallest_image(self, result: Tensor, reach: Sequence[int]) -> Dims:
        """The least spatial extents that give those of `result`."""
        axes = zip(result.dims[2:], reach, self.stride, self.pre_padding, self.post_padding, strict=True)
        return tuple(max(1, (n - 1) * s + r - pre - post) for n, r, s, pre, post in axes)
