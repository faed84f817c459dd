"""Matrix products, plain and grouped by expert."""

from hipserve.graph.data_type import DataType
from hipserve.graph.enums import MoeGroupedMatmulMode
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Tensor


class Matmul(Node, wire="MatmulAttributes"):
    """[..., M, K] by [..., K, N], of one rank. On each batch axis one extent must divide the other."""

    op = "matmul"

    a: Tensor
    b: Tensor
    c: Output

    def infer(self) -> None:
        self.has_rank(self.a, 2)
        self.has_rank(self.b, len(self.a.dims), len(self.a.dims))
        *a_batch, m, columns = self.a.dims
        *b_batch, rows, n = self.b.dims
        if rows != columns:
            raise self.wrong_dims(self.b, f"it needs {columns} rows, as many as {self.a} has columns")
        pairs = list(zip(a_batch, b_batch, strict=True))
        if any(max(pair) % min(pair) for pair in pairs):
            raise self.wrong_dims(self.b, f"each batch extent must divide, or be a multiple of, that in {a_batch}")
        self.produces(self.c, (*map(max, pairs), m, n))


class MoeGroupedMatmul(Node, wire="MoeGroupedMatmulAttributes"):
    """Multiplies each group of rows of `token` [1, T, K] by its expert in `weight` [E, K, N]."""

    op = "moe_grouped_matmul"

    token: Tensor
    weight: Tensor
    first_token_offset: Tensor
    token_index: Tensor | None = None
    token_ks: Tensor | None = None
    output: Output
    mode: MoeGroupedMatmulMode = MoeGroupedMatmulMode.NONE
    top_k: int = 0

    @property
    def rows(self) -> int:
        """How many rows the groups share among them."""
        gathers = self.mode is MoeGroupedMatmulMode.GATHER
        return self.token_index.size if gathers and self.token_index else self.token.dims[1]

    def infer(self) -> None:
        self.has_rank(self.token, 3, 3)
        self.has_rank(self.weight, 3, 3)
        experts, depth, n = self.weight.dims
        self.has_dims(self.token, (1, self.token.dims[1], depth))
        groups = self.first_token_offset.size
        if self.first_token_offset.dims != (groups, 1, 1) or groups % experts:
            raise self.wrong_dims(self.first_token_offset, f"it needs [G, 1, 1], G a multiple of the {experts} experts")
        self.has_dims(self.token_index, (1, self.rows, 1))
        self.has_dims(self.token_ks, (1, self.rows, 1))
        self.suggests(self.output, (1, self.rows, n))
        self.has_rank(self.output, 3, 3)
        scatters = self.mode is MoeGroupedMatmulMode.SCATTER
        self.has_dims(self.output, (1, self.output.dims[1] if scatters else self.rows, n))

    def check(self) -> None:
        routes = ("token_index", "token_ks")
        used = {"NONE": 0, "GATHER": 1, "SCATTER": 2}[self.mode.name]
        self.needs(f"mode {self.mode.name}", *routes[:used])
        self.excludes(f"mode {self.mode.name}", *routes[used:])
        self.in_range("top_k", 1 if self.token_ks else 0)
        for index in (self.first_token_offset, self.token_index, self.token_ks):
            self.has_type(index, DataType.INT32)


class MoeGroupedMatmulBwd(Node, wire="MoeGroupedMatmulBwdAttributes"):
    """The gradient of the experts' weights, with one group for each expert."""

    op = "moe_grouped_matmul_bwd"

    doutput: Tensor
    token: Tensor
    first_token_offset: Tensor
    dweight: Output

    def infer(self) -> None:
        self.has_rank(self.token, 3, 3)
        self.has_rank(self.doutput, 3, 3)
        (_, rows, depth), n, experts = self.token.dims, self.doutput.dims[2], self.first_token_offset.size
        self.has_dims(self.token, (1, rows, depth))
        self.has_dims(self.doutput, (1, rows, n))
        self.has_dims(self.first_token_offset, (experts, 1, 1))
        self.produces(self.dweight, (experts, depth, n))

    def check(self) -> None:
        self.has_type(self.first_token_offset, DataType.INT32)
