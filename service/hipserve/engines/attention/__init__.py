"""TRITON_ATTENTION: scaled dot-product attention and its gradients, in memory that grows with the length."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hipserve.engines.attention import tiles
from hipserve.engines.attention.arguments import TRITON_TYPES, Arguments
from hipserve.engines.attention.tiles import query_tiles
from hipserve.engines.contract import ALLOW_TF32, Declined, Engine, Launch
from hipserve.engines.dataflow import Dataflow
from hipserve.engines.fusion.grids import ceil_div
from hipserve.graph import DataType, Node, Sdpa, SdpaBackward
from hipserve_kernels.triton.attention.problem import Tiling

LARGEST_HEAD = 256
MOST_POSITIONS = 2**28  # sums of a few positions must fit 32 bits
FNUZ = (DataType.FP8_E4M3_FNUZ, DataType.FP8_E5M2_FNUZ)
UNCONVERTIBLE = {"sm_80": (DataType.FP8_E4M3, *FNUZ), "sm_90": FNUZ}


class AttentionEngine(Engine):
    name = "TRITON_ATTENTION"
    knobs = (ALLOW_TF32,)

    def claim(self, root: Node, flow: Dataflow) -> Sequence[Node] | Declined:
        if flow.target.backend == "cpu":
            return Declined("runs on GPUs only")
        if not isinstance(root, Sdpa | SdpaBackward):
            return Declined("takes attention and its gradient only")
        if root.compute_data_type == DataType.DOUBLE:
            return Declined("computes in FLOAT, and compute_data_type is DOUBLE")
        for name, tensor in root.tensors((*root.input_fields, *root.output_fields)):
            kind = tensor.data_type
            if kind not in TRITON_TYPES or kind in UNCONVERTIBLE.get(flow.target.name, ()):
                return Declined(f"{name} ({tensor}) is {kind.name}, which it cannot convert on {flow.target.name}")
            if name in ("q", "k", "v", "o", "do") and kind == DataType.DOUBLE:
                return Declined(f"{name} ({tensor}) is DOUBLE; the widest type is FLOAT")
            if name in ("k", "v") and tensor.dims[3] > LARGEST_HEAD:
                return Declined(f"{name} ({tensor}) has head size {tensor.dims[3]}; the largest is {LARGEST_HEAD}")
        _, heads, queries, keys = root.score_dims
        if max(heads * queries, keys) > MOST_POSITIONS:
            return Declined(f"q has {heads * queries} rows a batch and k {keys} keys; the most is {MOST_POSITIONS}")
        return [root]

    def lower(self, nodes: Sequence[Node], flow: Dataflow) -> Iterator[Sequence[Launch]]:
        (node,) = nodes
        assert isinstance(node, Sdpa | SdpaBackward)
        problem = Arguments(node, flow).problem
        if isinstance(node, Sdpa):
            for tiling in tiles.choices("forward", problem, flow.target):
                for split in tiles.with_splits(tiling, problem, flow.target):
                    yield _forward(Arguments(node, flow), split)
        else:
            by_query, by_key, by_both = (
                tiles.choices(kernel, problem, flow.target)
                for kernel in ("query_gradient", "key_gradients", "bias_gradient")
            )
            for pair in [(each, by_key[0]) for each in by_query] + [(by_query[0], each) for each in by_key[1:]]:
                yield _backward(Arguments(node, flow), *pair, by_both[0])


def _forward(arguments: Arguments, tiling: Tiling) -> list[Launch]:
    problem = arguments.problem
    count = query_tiles(problem, tiling)
    tiling = tiles.in_turns(tiling, problem, problem.batches * problem.heads // tiling.pack)
    kernels = [("forward.forward", count * tiling.splits)]
    if tiling.splits > 1:
        rows = (problem.batches * tiling.splits, problem.heads, problem.queries)
        arguments.add_scratch("split_sums", *rows, problem.v.columns)
        arguments.add_scratch("split_rows", *rows, 2)
        kernels.append(("forward.combine_splits", count))
    if problem.amax_s or problem.amax_o:
        arguments.add_scratch("tile_amax", 1, 1, count, 2)
        kernels.append(("forward.combine_amax", 2))
    if problem.rng_dump:
        kernels.append(("forward.dump_dropout", count))
    return [arguments.launch(kernel, programs, tiling) for kernel, programs in kernels]


def _backward(arguments: Arguments, by_query: Tiling, by_key: Tiling, by_both: Tiling) -> list[Launch]:
    for name in ("log_totals", "deltas"):
        arguments.add_scratch(name, arguments.problem.batches, arguments.problem.heads, arguments.problem.queries)
    problem = arguments.problem
    by_query = tiles.in_turns(by_query, problem, problem.batches * problem.heads // by_query.pack)
    launches = [arguments.launch("backward.query_gradient", query_tiles(problem, by_query), by_query)]
    parts = [(problem.k.heads, problem)]
    # Apart where each sums over a group of its own, or where the registers cannot hold both.
    if problem.k.heads != problem.v.heads or problem.k.padded_columns + problem.v.padded_columns > 256:
        parts = [(problem.k.heads, replace(problem, dv=None)), (problem.v.heads, replace(problem, dk=None))]
    for heads, part in parts:
        tiling = tiles.in_turns(by_key, problem, problem.batches * heads)
        programs = problem.batches * heads * ceil_div(problem.keys, tiling.keys)
        launches.append(arguments.launch("backward.key_gradients", programs, tiling, part))
    if bias := problem.dbias:
        programs = (
            bias.batches * bias.heads * ceil_div(bias.rows, by_both.queries) * ceil_div(bias.columns, by_both.keys)
        )
        launches.append(arguments.launch("backward.bias_gradient", programs, by_both))
    return launches
