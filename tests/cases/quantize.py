from tests.cases.case import Case

NARROW = ["fp8_e4m3", "fp8_e5m2", "fp8_e4m3_fnuz", "fp8_e5m2_fnuz", "fp6_e2m3", "fp6_e3m2", "fp4_e2m1", "int8", "int4"]
SCALES = ["fp8_e8m0", "fp8_e8m0", "float32", "fp8_e4m3", "bfloat16"]


def quantize(seed, data_type=None, narrow=None):
    """Even seeds quantize, and odd seeds dequantize."""
    case = Case(seed, data_type)
    narrow, scale_type, rank = narrow or case.turn(NARROW), case.pick(SCALES), case.between(1, 3)
    dims = [*case.dims(rank - 1), case.pick([5, 32, 70])]
    case.rng.shuffle(dims)
    if seed % 2:
        blocks = [case.pick([1, 2, 16, 32]) for _ in range(case.between(1, rank))]
        counts = [-(-n // block) for n, block in zip(dims, [1] * (rank - len(blocks)) + blocks, strict=True)]
        negative = case.chance(0.2)
        x, scale = case.input("x", dims, narrow), case.input("scale", counts, "int8" if negative else scale_type)
        case.output("y", case.graph.block_scale_dequantize(x, scale, blocks, is_negative_scale=negative))
        return case.finish()
    x, axis = case.input("x", dims, broadcast=False), case.pick([None, *range(rank)])
    y, scale = case.graph.block_scale_quantize(x, case.pick([2, 3, 16, 32]), axis=axis)
    case.output("y", y, narrow)
    case.output("scale", scale, scale_type)
    magnitudes = 10 ** case.rng.uniform(-2, 2) * (case.rng.random(dims) < 0.7)  # some whole blocks are zero
    return case.finish(x=case.rng.standard_normal(dims) * magnitudes)
