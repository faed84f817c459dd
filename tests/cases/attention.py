"""Each seed turns on one feature for sure, and may add others. `features` names exactly those to use instead."""

from hipserve.graph.tensor import packed
from tests.cases.case import Case

SHARED = ["plain", "causal", "bottom_right", "window", "bias", "scale", "padding", "ragged", "alibi", "dropout", "mask"]
FORWARD = [*SHARED, "paged", "sink", "block_mask", "row_outputs", "fp8"]
CLASHES = [("alibi", "bottom_right"), ("dropout", "mask"), ("paged", "ragged"), ("causal", "bottom_right")]
HEADS = [(1, 1, 1), (2, 2, 2), (3, 3, 3), (4, 2, 2), (4, 1, 1), (6, 2, 3)]  # of q, k and v
BSHD = (0, 2, 1, 3)


class Attention(Case):
    def __init__(self, seed, data_type, features, options):
        super().__init__(seed, data_type)
        self.on = set(features or [self.turn(options)])
        for feature in () if features or "plain" in self.on else options:
            clashes = any({feature, other} == set(pair) for pair in CLASHES for other in self.on)
            if self.chance(0.15) and not clashes and feature != "fp8":
                self.on.add(feature)
        self.batch, (self.heads, self.k_heads, self.v_heads) = self.between(1, 3), self.pick(HEADS)
        extents = [130, 260] if "block_mask" in self.on else [1, 5, 16, 33, 70, 140]
        self.queries, self.keys = self.pick(extents), self.pick(extents)
        self.depth = self.pick([8, 16, 24, 64])
        self.width = self.depth if self.chance(0.7) else self.pick([4, 32])
        self.fields, self.fixed = {}, {}
        self.add_masks()
        self.add_factors()

    def add_masks(self):
        on, fields = self.on, self.fields
        fields["causal_mask"] = bool({"causal", "alibi"} & on)
        fields["alibi_mask"] = "alibi" in on
        if "bottom_right" in on:
            spellings = [{"causal_mask_bottom_right": True}, {"diagonal_alignment": "bottom_right", "right_bound": 0}]
            fields |= self.pick(spellings)
        if "window" in on:
            fields |= {"left_bound": self.pick([-1, 0, 3, 20]), "right_bound": self.pick([-1, 0, 2, 20])}
        if "bias" in on:
            fields["attn_mask"] = self.broadcast("attn_mask")
        if {"padding", "paged"} & on:
            for name, extent in (("seq_len_q", self.queries), ("seq_len_kv", self.keys)):
                fields[name] = self.index(name, (self.batch, 1, 1, 1))
                if "ragged" not in on and self.chance(0.3):  # a sequence may be empty
                    self.fixed[name] = self.rng.choice([0, extent // 2, extent], (self.batch, 1, 1, 1))

    def add_factors(self):
        if "scale" in self.on:
            self.fields |= {"attn_scale_value": 0.3} if self.chance() else {"scale": self.scalar("scale", 0.2)}
        if "dropout" in self.on:
            self.fields["dropout_probability"] = self.pick([0.1, 0.5])
            self.fields |= {name: self.graph.tensor(name, (1,), data_type="int64") for name in ("seed", "offset")}
        if "mask" in self.on:
            self.fields["dropout_mask"] = self.broadcast("dropout_mask")
            self.fields["dropout_scale"] = self.scalar("dropout_scale", 1.25)

    def broadcast(self, name):
        dims = [extent if self.chance(0.7) else 1 for extent in (self.batch, self.heads, self.queries, self.keys)]
        return self.input(name, dims[self.between(0, 3) :])

    def dims_of(self, role):
        heads = {"k": self.k_heads, "v": self.v_heads}.get(role, self.heads)
        width = self.depth if role in "qk" else self.width
        return self.batch, heads, self.keys if role in "kv" else self.queries, width

    def make_ragged(self, tensor):
        """Offsets count rows, and the multiplier turns them into elements."""
        if "ragged" in self.on:
            strides = packed(tensor.dims, BSHD)
            offsets = self.index(f"{tensor.name}_offsets", (self.batch + 1, 1, 1, 1), self.pick(["int32", "int64"]))
            tensor.set_stride(strides).set_ragged_offset(offsets, self.pick([1, strides[2]]))
        return tensor

    def operand(self, name, role, data_type=None):
        if "paged" in self.on and role in "kv":
            size = self.pick([1, 4, 16])
            pages = -(-self.keys // size)
            self.fields[f"page_table_{name}"] = self.index(f"page_table_{name}", (self.batch, 1, pages, 1))
            self.fields["max_seq_len_kv"] = self.keys
            _, heads, _, width = self.dims_of(role)
            return self.input(name, (self.batch * pages + 2, heads, size, width), data_type)
        return self.make_ragged(self.input(name, self.dims_of(role), data_type))

    def rows(self):
        return (self.batch, self.heads, self.queries, 1)[: self.pick([3, 4, 4])]


def attention(seed, data_type=None, features=None):
    case = Attention(seed, data_type, features, FORWARD)
    graph, fields = case.graph, case.fields
    narrow = case.pick(["fp8_e4m3", "fp8_e5m2"]) if "fp8" in case.on else None
    q, k, v = (case.operand(name, name, narrow) for name in "qkv")
    extras = {"stats": case.rows()} if case.chance() else {}
    if "sink" in case.on:
        fields["sink_token"] = case.input("sink_token", (1, case.heads, 1, 1), "float32")
    if "block_mask" in case.on:
        fields["block_mask"] = case.index("block_mask", (case.batch, case.heads, -(-case.queries // 128), 1), "uint8")
    if "row_outputs" in case.on:
        extras |= {"max": case.rows(), "sum_exp": case.rows()}
    if "dropout" in case.on and case.chance():
        extras["rng_dump"] = (case.batch, case.heads, case.queries, case.keys)
    if narrow:
        fields |= {name: case.scalar(name, 0.75) for name in ("descale_q", "descale_k", "descale_v", "scale_o")}
        fields |= {"scale_s": 64.0, "descale_s": 1 / 64}
        extras |= {"amax_s": (1, 1, 1, 1), "amax_o": (1, 1, 1, 1)}
    fields |= {name: case.output(name, graph.virtual(dims), case.wide) for name, dims in extras.items()}
    case.make_ragged(case.output("o", graph.sdpa(q, k, v, **fields)[0]))
    return case.finish(**case.fixed)


def attention_backward(seed, data_type=None, features=None):
    case = Attention(seed, data_type, features, SHARED)
    q, k, v, do = (case.operand(name, name[-1]) for name in ("q", "k", "v", "do"))
    o = case.make_ragged(case.input("o", do.dims, broadcast=False))
    stats = case.input("stats", case.rows(), case.wide, broadcast=False)
    if "bias" in case.on and case.chance(0.7):
        case.fields["dbias"] = case.output("dbias", case.graph.virtual(case.fields["attn_mask"].dims))
    results = case.graph.sdpa_backward(q, k, v, o, do, stats, **case.fields)
    for name, result in zip(["dq", "dk", "dv"], results, strict=True):
        case.make_ragged(case.output(name, result))
    return case.finish(**case.fixed)
