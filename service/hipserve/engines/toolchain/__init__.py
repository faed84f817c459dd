"""Compiles a kernel for a target, with no GPU and no PyTorch. Each compiler is imported when it is first needed."""

import hashlib
import pickle
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import hipserve_kernels
from hipserve.engines.contract import Source
from hipserve.engines.toolchain.code_object import describe, plain_types
from hipserve.errors import UnsupportedGraph
from hipserve.target import Binary, Target

COMPILERS = {"hip": ("triton", "hip-python"), "cuda": ("triton", "nvidia-cuda-nvrtc"), "interpreter": ("triton",)}


def compile_kernel(source: Source, target: Target) -> Binary:
    """A Triton kernel gets fewer stages until it fits the target's shared memory, or else `UnsupportedGraph`.

    Tensor descriptors made in a kernel need scratch memory on NVIDIA: 128 bytes for each, in each program, on a
    128-byte boundary. Give it as one more pointer than the function has parameters.
    """
    if source.language == "numpy":
        return Binary(source.name, source.text.encode(), plain_types(source))
    if target.backend == "interpreter":
        image = pickle.dumps((source.text, source.signature, dict(source.constants)))
        return Binary(source.name, image, plain_types(source), source.block)
    if not find_spec("triton"):  # either extra brings it
        raise UnsupportedGraph(
            f"the compilers for {target.name} are not installed; run "
            f"`pip install '.[{'rocm' if target.backend == 'hip' else 'cuda'}]'` in hipserve's source folder"
        )
    if source.language == "hip":
        from hipserve.engines.toolchain.rtc import compile_hip

        return describe(source, target, compile_hip(source, target))
    from hipserve.engines.toolchain.triton_aot import compile_triton

    return compile_triton(source, target)[0]


def assembly(source: Source, target: Target) -> str:
    """The AMDGCN or PTX text of a Triton kernel."""
    from hipserve.engines.toolchain.triton_aot import compile_triton

    return compile_triton(source, target)[1]


def fingerprint(target: Target) -> dict[str, str]:
    """Everything besides the graph, the options and the target that shapes a plan and its kernels."""
    return {"hipserve": _own_code()} | {name: _version(name) for name in COMPILERS.get(target.backend, ())}


@cache
def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


@cache
def _own_code() -> str:
    package = Path(__file__).parents[2]
    folders = [package / "graph", package / "engines", package / "planner", Path(hipserve_kernels.__file__).parent]
    files = [file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".hip")]
    digest = hashlib.sha256()
    for file in [package / "target.py", *files]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
