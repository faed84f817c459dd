"""Kernels mean on the interpreter what they mean on a GPU. With a GPU at hand, most of these run there too."""

import textwrap

import ml_dtypes
import numpy as np
import pytest

from hipserve.engines.contract import Source
from hipserve.engines.toolchain import compile_kernel
from hipserve.runtime import DeviceFault, open_device
from tests.runtime.support import HEADER, download, upload

BF16 = ml_dtypes.bfloat16
TYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "int32": "i32", "int64": "i64"}
HELPERS = """
@triton.jit
def first_largest(a, i, b, j):
    return tl.where(b > a, b, a), tl.where((b > a) | ((b == a) & (j < i)), j, i)
"""
SQUARE = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)


def launch(device_name, body, x, dtype=np.float32, count=256, grid=(1, 1, 1), offset=0):
    """Runs `body`, which sees the pointers x and y and the indices i (256) and square (16 by 16)."""
    head = "i = tl.arange(0, 256)\nsquare = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]\n"
    text = f"{HEADER}{HELPERS}\n@triton.jit\ndef kernel(x, y):\n" + textwrap.indent(head + body, "    ")
    signature = tuple(f"*{TYPES[np.dtype(kind).name]}:16" for kind in (x.dtype, dtype))
    device = open_device(device_name)
    kernel = device.load(compile_kernel(Source("triton", "kernel", text, signature, block=128), device.target))
    stream = device.create_stream()
    addresses = [upload(device, stream, array) for array in (x, np.zeros(count, dtype))]
    device.prepare(kernel, grid, [addresses[0] + offset, addresses[1]])(stream)
    return download(device, stream, addresses[1], count, dtype)


@pytest.mark.parametrize(
    "name, narrow", [("bfloat16", BF16), ("float16", np.float16), ("float8e5", ml_dtypes.float8_e5m2)]
)
def test_narrowing_rounds_to_nearest_even(gpu_name, name, narrow):
    x = np.concatenate([1 + np.arange(128) / 512, SQUARE[:8].ravel() * 100]).astype(np.float32)
    y = launch(gpu_name, f"tl.store(y + i, tl.load(x + i).to(tl.{name}).to(tl.float32))", x)
    assert (y == x.astype(narrow)).all()


def test_narrowing_toward_zero(gpu_name):
    y = launch(gpu_name, "tl.store(y + i, tl.load(x + i).to(tl.bfloat16, fp_downcast_rounding='rtz'))", SQUARE, BF16)
    assert (y.view(np.uint16) == SQUARE.ravel().view(np.uint32) >> 16).all()


def test_bfloat16_arithmetic_and_comparison(gpu_name):
    x = SQUARE.ravel().astype(BF16)
    y = launch(gpu_name, "v = tl.load(x + i)\ntl.store(y + i, tl.where(v < -v, v * v, v + v))", x, BF16)
    assert (y == np.where(x < 0, x * x, x + x)).all()


def test_bfloat16_dot_sums_in_float32(gpu_name):
    x = SQUARE.astype(BF16)
    y = launch(gpu_name, "v = tl.load(x + square)\ntl.store(y + square, tl.dot(v, v))", x)
    np.testing.assert_allclose(y.reshape(16, 16), x.astype(float) @ x.astype(float), atol=1e-5)


def test_loop_counters_methods_and_builtins_are_tensors(gpu_name):
    body = """
total = tl.zeros((256,), tl.int64)
for step in range(1, tl.load(x + 3)):
    total += step.to(tl.int64) << 32
tl.store(y + i, total + min(i, 5) + tl.load(x + i).max() + ((tl.load(x) == 0) & (i < 2)).to(tl.int64))
"""
    x = np.arange(256, dtype=np.int32)
    assert (launch(gpu_name, body, x, np.int64) == (3 << 32) + np.minimum(x, 5, dtype=np.int64) + 255 + (x < 2)).all()


def test_reduction_with_its_own_function(gpu_name):
    body = """
_, index = tl.reduce((tl.load(x + square), square % 16), 1, first_largest)
tl.store(y + tl.arange(0, 16), index)
"""
    assert (launch(gpu_name, body, SQUARE, np.int32, count=16) == SQUARE.argmax(1)).all()


@pytest.mark.interpreter
@pytest.mark.parametrize("precision, expected", [("ieee", 1024.5), ("tf32", 1024)])
def test_float32_dot_loses_bits_unless_it_asks_for_them(precision, expected):
    body = f"""
ones = tl.full((16, 16), 1, tl.float32)
tl.store(y + square, tl.dot(tl.load(x + square), ones, input_precision="{precision}"))
"""
    assert launch("interpreter", body, np.eye(16, dtype=np.float32) * 1024.5)[0] == expected


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "body, options, message",
    [
        ("tl.load(x + i + 1)", {}, "kernel reads 0x"),
        ("tl.load(x + i - 1, i < 9)", {}, "kernel reads 0x"),
        ("tl.store(y + i, 1.0)", {"count": 255}, "kernel writes 0x"),
        ("tl.atomic_add(y + 256, 1.0)", {}, "kernel updates 0x"),
        ("tl.load(x)", {"offset": 4}, r"\*fp32:16"),
        ("tl.load(x)", {"grid": (1, 65536, 1)}, "grid"),
        ("tl.multiple_of(tl.program_id(0) + 8, 16)", {}, "8 is declared a multiple of 16"),
        ("tl.max_contiguous(x + i % 49, 2)", {}, "axis 0 is declared contiguous in runs of 2"),
        ("tl.max_contiguous(square, [2, 1])", {}, "axis 0 is declared contiguous in runs of 2"),
    ],
)
def test_what_a_gpu_forbids_is_a_fault(body, options, message):
    with pytest.raises(DeviceFault, match=message):
        launch("interpreter", body, SQUARE, **options)


@pytest.mark.interpreter
def test_a_true_promise_of_contiguity_is_accepted():
    body = "tl.store(tl.max_contiguous(y + i, 512), tl.load(x + tl.max_contiguous(i % 8, 8)))"
    assert launch("interpreter", body, SQUARE).tolist() == np.tile(SQUARE.ravel()[:8], 32).tolist()
