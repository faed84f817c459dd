"""ADD_RELU: an engine that runs relu(a + b) as one Triton kernel."""

from collections.abc import Iterator, Sequence
from importlib.resources import files

from hipserve.engines import Dataflow, Declined, Engine, Knob, Launch, Source
from hipserve.graph import DataType, Node, Pointwise, PointwiseMode, row_major

KERNEL = files(__name__).joinpath("kernel.py").read_text()  # as text: only the compiler's processes import Triton
WARPS = Knob("add_relu.warps", "A block has 2 to the power of this many warps.", default=2, maximum=3)


class AddReluEngine(Engine):
    name = "ADD_RELU"
    knobs = (WARPS,)

    def claim(self, root: Node, flow: Dataflow) -> Sequence[Node] | Declined:
        if flow.target.backend == "cpu":
            return Declined("runs a Triton kernel, and the target is cpu")
        if not (isinstance(root, Pointwise) and root.operation == PointwiseMode.ADD):
            return Declined("takes only an ADD that a ReLU follows")
        total = flow.operand(root.out_0).slot
        relu = next((reader for reader in flow.readers[total] if is_plain_relu(reader)), None)
        if relu is None or relu.inputs != root.outputs:
            return Declined(f"needs a ReLU with no clips that reads {root.out_0}")
        if flow.escapes(total, [relu]):
            return Declined(f"does not store {root.out_0}, which others need")
        if {root.compute_data_type, relu.compute_data_type, root.out_0.data_type} != {DataType.FLOAT}:
            return Declined("computes in FLOAT only")
        dims = root.out_0.dims
        for tensor in (*root.inputs, *relu.outputs):
            if tensor.value is not None or tensor.ragged_offset:
                return Declined(f"takes plain memory, and {tensor} is baked or ragged")
            operand = flow.operand(tensor)
            if (operand.data_type, operand.dims, operand.strides) != (DataType.FLOAT, dims, row_major(dims)):
                return Declined(f"takes row-major FLOAT tensors of one shape, and {tensor} is not one")
        return [root, relu]

    def lower(self, nodes: Sequence[Node], flow: Dataflow) -> Iterator[Sequence[Launch]]:
        add, relu = nodes
        a, b, y = operands = [flow.operand(tensor) for tensor in (*add.inputs, *relu.outputs)]
        size, threads = relu.outputs[0].size, flow.target.warp_size << flow.knob(WARPS)
        # Promising alignment lets the compiler move 16 bytes at a time.
        pointers = ["*fp32:16" if operand.aligned else "*fp32" for operand in operands]
        signature = (*pointers, "i64" if size % 16 else "i64:16")
        for block in (4 * threads, 16 * threads):  # tuning times both
            source = Source("triton", "add_relu", KERNEL, signature, threads, {"BLOCK": block})
            yield [Launch(source, (-(-size // block), 1, 1), [a, b, y, size])]


def is_plain_relu(node: Node) -> bool:
    return (
        isinstance(node, Pointwise)
        and node.operation == PointwiseMode.RELU_FWD
        and not (node.relu_lower_clip or node.relu_lower_clip_slope)
        and node.relu_upper_clip is None
    )
