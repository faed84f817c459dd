import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hipserve.engines.contract import Source
from hipserve.engines.toolchain import assembly, compile_kernel
from hipserve.engines.toolchain.code_object import amd_metadata
from hipserve.errors import Internal, UnsupportedGraph
from hipserve.runtime.gpu import pack
from hipserve.target import TARGETS, Target
from tests.runtime.support import ADD_SCALAR, HEADER
from tests.runtime.test_interpreter import launch

AMD = [target for target in TARGETS.values() if target.backend == "hip"]

MATMUL = Source(
    "triton",
    "matmul",
    HEADER
    + """
@triton.jit
def matmul(a, b, c, steps):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile), total)
    tl.store(c + tile, total)
""",
    ("*fp16:16", "*fp16:16", "*fp32:16", "i32"),
    block=128,
    options={"num_stages": 4},
)


@pytest.mark.parametrize("target", AMD, ids=lambda target: target.name)
def test_arguments_are_packed_where_the_code_object_reads_them(target):
    binary = compile_kernel(ADD_SCALAR, target)
    kernel = amd_metadata(binary.image)
    offsets = [argument[".offset"] for argument in kernel[".args"] if "hidden" not in argument[".value_kind"]]
    assert pack(binary, [0, 0, 0, 0])[1] == offsets
    assert (binary.block, target.warp_size) == (kernel[".max_flat_workgroup_size"], kernel[".wavefront_size"])
    assert binary.registers > 0 and binary.spilled_bytes == 0


def test_spills_are_reported():
    roomy = compile_kernel(MATMUL, TARGETS["sm_80"])
    cramped = compile_kernel(dataclasses.replace(MATMUL, options={"maxnreg": 32}), TARGETS["sm_80"])
    assert roomy.registers > 32 >= cramped.registers
    assert cramped.spilled_bytes > roomy.spilled_bytes == 0


def test_stages_are_dropped_until_the_kernel_fits():
    assert compile_kernel(MATMUL, Target("sm_90", "cuda", 32, 40_000, 1)).shared_bytes == 2 * 2 * 64 * 64 * 2
    with pytest.raises(UnsupportedGraph, match=r"matmul needs \d+ bytes of shared memory; sm_90 has 100"):
        compile_kernel(MATMUL, Target("sm_90", "cuda", 32, 100, 1))


def test_assembly_shows_the_matrix_instruction():
    assert "v_mfma" in assembly(MATMUL, TARGETS["gfx942"])


def test_descriptors_take_their_scratch_as_a_last_argument():
    text = """
@triton.jit
def clear(x):
    tl.make_tensor_descriptor(x, [64, 64], [64, 1], [64, 64]).store([0, 0], tl.zeros((64, 64), tl.float16))
"""
    source = Source("triton", "clear", HEADER + text, ("*fp16:16", "*i8"), block=128)
    assert compile_kernel(source, TARGETS["sm_90"]).null_pointers == 1
    with pytest.raises(Internal, match="128 bytes of scratch"):
        compile_kernel(dataclasses.replace(source, signature=("*fp16:16",)), TARGETS["sm_90"])


@pytest.mark.interpreter
def test_compiles_while_another_thread_interprets():
    x = np.arange(256, dtype=np.float32)
    with ThreadPoolExecutor(1) as pool:
        images = [pool.submit(lambda: compile_kernel(ADD_SCALAR, TARGETS["gfx942"]).image) for _ in range(3)]
        while not images[-1].done():
            assert launch("interpreter", "tl.store(y, tl.sum(tl.load(x + i)))", x)[0] == x.sum()
    assert len({image.result() for image in images}) == 1


def test_needs_no_pytorch_and_leaves_no_files(tmp_path):
    script = """
import sys
from hipserve.engines.toolchain import compile_kernel, fingerprint
from hipserve.target import TARGETS
from tests.runtime.support import ADD_SCALAR

assert fingerprint(TARGETS["gfx942"])["triton"].startswith("3.") and "triton" not in sys.modules
for name in ("gfx942", "sm_90"):
    assert compile_kernel(ADD_SCALAR, TARGETS[name]).image.startswith(b"\\x7fELF")
assert "torch" not in sys.modules
"""
    folders = dict.fromkeys(("TRITON_CACHE_DIR", "TRITON_HOME", "TMPDIR"), str(tmp_path))
    subprocess.run([sys.executable, "-c", script], env=os.environ | folders, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gfx942", "sm_90"])
def test_error_in_hip_source_gives_the_compilers_log(hiprtc, name):
    with pytest.raises(Internal, match="no_such_name"):
        compile_kernel(
            Source("hip", "broken", 'extern "C" __global__ void broken() { no_such_name; }', ()), TARGETS[name]
        )


def test_the_amd_pass_that_crashes_at_random_does_not_run(monkeypatch, capfd):
    monkeypatch.setenv("MLIR_ENABLE_DUMP", "1")
    compile_kernel(ADD_SCALAR, TARGETS["gfx942"])
    passes = capfd.readouterr().err
    assert "TritonAMDGPUConvertToBufferOps" in passes and "FoldTrueCmpI" not in passes
