import triton
import triton.language as tl


@triton.jit
def add_relu(a, b, y, size, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(a + i, i < size) + tl.load(b + i, i < size)
    tl.store(y + i, tl.where(total < 0, 0.0, total), i < size)  # tl.maximum would drop a NaN
