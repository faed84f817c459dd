"""HIP_DIRECT: a naive convolution and a ReLU in HIP C++. The smallest whole engine: copy it to write a plugin."""

from collections.abc import Iterator, Mapping, Sequence

from hipserve.engines.contract import Declined, Engine, Launch, Operand, Source
from hipserve.engines.dataflow import Dataflow
from hipserve.graph import ConvMode, ConvolutionFwd, DataType, Node, Pointwise, PointwiseMode
from hipserve_kernels import hip

BLOCK = 256
MOST_THREADS = 2**32 - BLOCK  # HIP counts the threads along an axis in 32 bits

Constants = Mapping[str, int | tuple[int, ...]]


class HipDirectEngine(Engine):
    name = "HIP_DIRECT"

    def claim(self, root: Node, flow: Dataflow) -> Sequence[Node] | Declined:
        if flow.target.backend not in ("hip", "cuda"):
            return Declined(f"compiles HIP C++ for a GPU, and the target is {flow.target.name}")
        if isinstance(root, ConvolutionFwd):
            if len(root.x.dims) != 4:
                return Declined(f"takes 2 spatial axes, and {root.x} has {len(root.x.dims) - 2}")
        elif isinstance(root, Pointwise) and root.operation == PointwiseMode.RELU_FWD:
            if root.relu_lower_clip or root.relu_lower_clip_slope or root.relu_upper_clip is not None:
                return Declined("takes a ReLU with no relu_lower_clip, relu_lower_clip_slope or relu_upper_clip")
            if root.in_0.dims != root.out_0.dims:
                return Declined(f"does not broadcast {root.in_0} to {root.out_0}")
        else:
            return Declined("takes forward convolutions and ReLUs only")
        if root.compute_data_type == DataType.DOUBLE:
            return Declined("computes in FLOAT, and compute_data_type is DOUBLE")
        for tensor in (*root.inputs, *root.outputs):
            if tensor.data_type != DataType.FLOAT:
                return Declined(f"takes FLOAT, and {tensor} is {tensor.data_type.name}")
            if tensor.value is not None:
                return Declined(f"reads from memory, and {tensor} has a baked value")
        if root.outputs[0].size > MOST_THREADS:
            return Declined(f"writes at most {MOST_THREADS} elements, and {root.outputs[0]} has more")
        return [root]

    def lower(self, nodes: Sequence[Node], flow: Dataflow) -> Iterator[Sequence[Launch]]:
        (node,) = nodes
        operands = [flow.operand(tensor) for tensor in (*node.inputs, *node.outputs)]
        if isinstance(node, ConvolutionFwd):
            name, constants = "conv_forward_naive_kernel", _convolution_constants(node, *operands)
        else:
            name, constants = "relu_forward_kernel", _relu_constants(node.outputs[0].size, *operands)
        defines = "".join(f"#define {key} {_literal(value)}\n" for key, value in constants.items())
        source = Source("hip", name, defines + hip.read(name), ("*fp32",) * len(operands), BLOCK)
        yield [Launch(source, (-(-node.outputs[0].size // BLOCK), 1, 1), operands)]


def _convolution_constants(node: ConvolutionFwd, x: Operand, w: Operand, y: Operand) -> Constants:
    groups = {
        "N K OH OW": y.dims,
        "H W": x.dims[2:],
        "GROUP_CHANNELS R S": w.dims[1:],
        "X_N X_C X_H X_W": x.strides,
        "W_K W_C W_R W_S": w.strides,
        "Y_N Y_K Y_H Y_W": y.strides,
        "PAD_H PAD_W": node.pre_padding,
        "STRIDE_H STRIDE_W": node.stride,
        "DILATION_H DILATION_W": node.dilation,
        "GROUPS FLIP": (node.groups, node.conv_mode == ConvMode.CONVOLUTION),
    }
    return {name: value for names, values in groups.items() for name, value in zip(names.split(), values, strict=True)}


def _relu_constants(size: int, x: Operand, y: Operand) -> Constants:
    return {"SIZE": size, "RANK": len(y.dims), "DIMS": y.dims, "X_STRIDES": x.strides, "Y_STRIDES": y.strides}


def _literal(value: int | tuple[int, ...]) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value or (0,))) + "}"  # C++ has no empty array
    return f"({value:d}LL)"
