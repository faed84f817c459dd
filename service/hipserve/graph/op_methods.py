"""The builder's method for each op, in the vocabulary of hipDNN's frontend.

Each passes further keywords to `add_node`: `name`, `compute_data_type` and any field of the op's declaration.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from hipserve.errors import InvalidGraph
from hipserve.graph.builder import Operand
from hipserve.graph.enums import NormFwdPhase, PaddingMode, ReductionMode, ResampleMode
from hipserve.graph.ops.attention import Sdpa, SdpaBackward
from hipserve.graph.ops.batchnorm import Batchnorm, BatchnormBackward, BatchnormInference, BatchnormInferenceVarianceExt
from hipserve.graph.ops.block_scale import BlockScaleDequantize, BlockScaleQuantize
from hipserve.graph.ops.convolution import ConvolutionBwd, ConvolutionFwd, ConvolutionWrw
from hipserve.graph.ops.custom import Concat, CustomOp, Gather, Random, ScatterAdd, View
from hipserve.graph.ops.matmul import Matmul, MoeGroupedMatmul, MoeGroupedMatmulBwd
from hipserve.graph.ops.normalization import Layernorm, LayernormBackward, RMSNorm, RMSNormBackward
from hipserve.graph.ops.reduction import Reduction
from hipserve.graph.ops.resample import ResampleBwd, ResampleFwd
from hipserve.graph.pointwise_methods import PointwiseMethods
from hipserve.graph.tensor import UNKNOWN, Tensor

Extents = Iterable[int] | None


def _window(image: Tensor, fields: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Expand `padding` to both sides, and one number to every spatial axis."""
    padding = fields.pop("padding", 0)
    for name, default in {"pre_padding": padding, "post_padding": padding, **defaults}.items():
        value = default if fields.get(name) is None else fields[name]
        fields[name] = (value,) * (len(image.dims) - 2) if isinstance(value, int) else value
    return fields


def _convolution(image: Tensor, fields: dict[str, Any]) -> dict[str, Any]:
    return _window(image, fields, stride=1, dilation=1)


def _pooling(image: Tensor, mode: ResampleMode | str, window: Any, fields: dict[str, Any]) -> dict[str, Any]:
    fields = {"resample_mode": mode, "padding_mode": PaddingMode.NEG_INF_PAD, **fields}
    return _window(image, fields, window=window, stride=window)


def _normalized(scale: Tensor, fields: dict[str, Any]) -> dict[str, Any]:
    """By default the axes of `scale` after its leading 1s."""
    ones = next((axis for axis, extent in enumerate(scale.dims) if extent != 1), len(scale.dims) - 1)
    return {"normalized_dim_count": len(scale.dims) - ones, **fields}


def _phase(training: bool) -> NormFwdPhase:
    return NormFwdPhase.TRAINING if training else NormFwdPhase.INFERENCE


class OpMethods(PointwiseMethods):
    def reduction(
        self, x: Tensor, mode: ReductionMode | str, dim: Extents = None, *, axes: Extents = None, **fields: Any
    ) -> Tensor:
        """Give the result's `dim`, or the `axes` to reduce, or call `set_dim` on the result."""
        if axes is not None:
            rank, axes = len(x.dims), list(axes)
            if x.dims is UNKNOWN or not all(-rank <= axis < rank for axis in axes):
                raise InvalidGraph(f"{x} with dims {list(x.dims)} does not have all the axes {axes}")
            dim = [1 if axis in axes or axis - rank in axes else extent for axis, extent in enumerate(x.dims)]
        return self.add_node(Reduction, x=x, y=self.virtual(dim), mode=mode, **fields).y

    def conv_fprop(self, x: Tensor, w: Tensor, **fields: Any) -> Tensor:
        """Takes `padding` (or `pre_padding` and `post_padding`), `stride` and `dilation`: a number or one an axis."""
        return self.add_node(ConvolutionFwd, x=x, w=w, **_convolution(x, fields)).y

    def conv_dgrad(self, dy: Tensor, w: Tensor, dim: Extents = None, **fields: Any) -> Tensor:
        return self.add_node(ConvolutionBwd, dy=dy, w=w, dx=self.virtual(dim), **_convolution(w, fields)).dx

    def conv_wgrad(self, dy: Tensor, x: Tensor, dim: Extents = None, **fields: Any) -> Tensor:
        return self.add_node(ConvolutionWrw, dy=dy, x=x, dw=self.virtual(dim), **_convolution(x, fields)).dw

    def resample_fwd(
        self, x: Tensor, mode: ResampleMode | str, window: Extents | int, generate_index: bool = False, **fields: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y and the index. The stride defaults to the window, and padding never wins a maximum."""
        fields = _pooling(x, mode, window, fields)
        node = self.add_node(ResampleFwd, x=x, index=generate_index, generate_index=generate_index or None, **fields)
        return node.y, node.index

    def resample_bwd(
        self, dy: Tensor, mode: ResampleMode | str, window: Extents | int, dim: Extents = None, **fields: Any
    ) -> Tensor:
        return self.add_node(ResampleBwd, dy=dy, dx=self.virtual(dim), **_pooling(dy, mode, window, fields)).dx

    def matmul(self, a: Tensor, b: Tensor, **fields: Any) -> Tensor:
        return self.add_node(Matmul, a=a, b=b, **fields).c

    def moe_grouped_matmul(self, token: Tensor, weight: Tensor, first_token_offset: Tensor, **fields: Any) -> Tensor:
        fields |= {"token": token, "weight": weight, "first_token_offset": first_token_offset}
        return self.add_node(MoeGroupedMatmul, **fields).output

    def moe_grouped_matmul_bwd(
        self, doutput: Tensor, token: Tensor, first_token_offset: Tensor, **fields: Any
    ) -> Tensor:
        fields |= {"doutput": doutput, "token": token, "first_token_offset": first_token_offset}
        return self.add_node(MoeGroupedMatmulBwd, **fields).dweight

    def batchnorm(
        self, x: Tensor, scale: Tensor, bias: Tensor, epsilon: Operand = 1e-5, **fields: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """Returns y, mean, inv_variance, and the next running mean and variance if given `prev_running_mean`."""
        running = fields.get("prev_running_mean") is not None
        wanted = {"mean": True, "inv_variance": True, "next_running_mean": running, "next_running_variance": running}
        fields = wanted | fields
        node = self.add_node(Batchnorm, x=x, scale=scale, bias=bias, epsilon=epsilon, **fields)
        return node.y, node.mean, node.inv_variance, node.next_running_mean, node.next_running_variance

    def batchnorm_inference(
        self, x: Tensor, mean: Tensor, inv_variance: Tensor, scale: Tensor, bias: Tensor, **fields: Any
    ) -> Tensor:
        fields |= {"mean": mean, "inv_variance": inv_variance}
        return self.add_node(BatchnormInference, x=x, scale=scale, bias=bias, **fields).y

    def batchnorm_inference_variance_ext(
        self,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        epsilon: Operand = 1e-5,
        **fields: Any,
    ) -> Tensor:
        fields |= {"mean": mean, "variance": variance, "epsilon": epsilon}
        return self.add_node(BatchnormInferenceVarianceExt, x=x, scale=scale, bias=bias, **fields).y

    def batchnorm_backward(self, dy: Tensor, x: Tensor, scale: Tensor, **fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Returns dx, dscale and dbias."""
        node = self.add_node(BatchnormBackward, dy=dy, x=x, scale=scale, **fields)
        return node.dx, node.dscale, node.dbias

    def layernorm(
        self, x: Tensor, scale: Tensor, bias: Tensor, epsilon: Operand = 1e-5, training: bool = False, **fields: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns y, and in training mean and inv_variance."""
        fields = {"mean": training, "inv_variance": training, "forward_phase": _phase(training), **fields}
        node = self.add_node(Layernorm, x=x, scale=scale, bias=bias, epsilon=epsilon, **_normalized(scale, fields))
        return node.y, node.mean, node.inv_variance

    def layernorm_backward(self, dy: Tensor, x: Tensor, scale: Tensor, **fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Takes `mean` and `inv_variance`, or `epsilon`. Returns dx, dscale and dbias."""
        node = self.add_node(LayernormBackward, dy=dy, x=x, scale=scale, **_normalized(scale, fields))
        return node.dx, node.dscale, node.dbias

    def rmsnorm(
        self, x: Tensor, scale: Tensor, epsilon: Operand = 1e-5, training: bool = False, **fields: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y, and in training inv_rms."""
        fields = {"inv_rms": training, "forward_phase": _phase(training), **fields}
        node = self.add_node(RMSNorm, x=x, scale=scale, epsilon=epsilon, **fields)
        return node.y, node.inv_rms

    def rmsnorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, inv_rms: Tensor, dbias: bool = False, **fields: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns dx, dscale, and dbias if asked."""
        node = self.add_node(RMSNormBackward, dy=dy, x=x, scale=scale, inv_rms=inv_rms, dbias=dbias, **fields)
        return node.dx, node.dscale, node.dbias

    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, generate_stats: bool = False, **fields: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns o, and stats if asked. For another output, pass a `virtual()` tensor as its field."""
        fields = {"stats": generate_stats, "generate_stats": generate_stats or None, **fields}
        node = self.add_node(Sdpa, q=q, k=k, v=v, **fields)
        return node.o, node.stats

    def sdpa_backward(
        self, q: Tensor, k: Tensor, v: Tensor, o: Tensor, do: Tensor, stats: Tensor, **fields: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns dq, dk and dv. For the gradient of `attn_mask`, pass a `virtual()` tensor as `dbias`."""
        node = self.add_node(SdpaBackward, q=q, k=k, v=v, o=o, do=do, stats=stats, **fields)
        return node.dq, node.dk, node.dv

    def block_scale_quantize(self, x: Tensor, block_size: int, **fields: Any) -> tuple[Tensor, Tensor]:
        """Returns y and the scales, by default FP8_E4M3 and FP8_E8M0."""
        node = self.add_node(BlockScaleQuantize, x=x, block_size=block_size, **fields)
        return node.y, node.scale

    def block_scale_dequantize(self, x: Tensor, scale: Tensor, block_size: Extents | int, **fields: Any) -> Tensor:
        blocks = (block_size,) if isinstance(block_size, int) else block_size
        return self.add_node(BlockScaleDequantize, x=x, scale=scale, block_size=blocks, **fields).y

    def view(self, x: Tensor, dim: Extents = None, strides: Extents = None, offset: int = 0, **fields: Any) -> Tensor:
        """Reshape, transpose or slice: `strides` and `offset` count the elements of `x` in row-major order."""
        return self.add_node(View, x=x, y=self.virtual(dim), strides=strides, offset=offset, **fields).y

    def concat(self, xs: Sequence[Tensor], axis: int = 0, **fields: Any) -> Tensor:
        return self.add_node(Concat, xs=xs, axis=axis, **fields).y

    def gather(self, x: Tensor, index: Tensor, axis: int = 0, **fields: Any) -> Tensor:
        return self.add_node(Gather, x=x, index=index, axis=axis, **fields).y

    def scatter_add(self, updates: Tensor, index: Tensor, axis: int = 0, dim: Extents = None, **fields: Any) -> Tensor:
        return self.add_node(ScatterAdd, updates=updates, index=index, y=self.virtual(dim), axis=axis, **fields).y

    def random(self, seed: Tensor | int, dim: Extents = None, stream: int = 0, **fields: Any) -> Tensor:
        return self.add_node(Random, seed=seed, y=self.virtual(dim), stream=stream, **fields).y

    def custom_op(
        self, custom_op_id: str, inputs: Sequence[Tensor], outputs: int = 1, data: bytes = b"", **fields: Any
    ) -> tuple[Tensor, ...]:
        """An op of a plugin. Call `set_dim` on each result."""
        fields |= {"input_tensors": inputs, "output_tensors": [self.virtual() for _ in range(outputs)]}
        return self.add_node(CustomOp, custom_op_id=custom_op_id, data=data, **fields).outputs
