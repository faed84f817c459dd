"""HIP C++, through hiprtc for AMD and NVRTC for NVIDIA."""

from collections.abc import Callable
from typing import Any

from hipserve.engines.contract import Source
from hipserve.errors import Internal, UnsupportedGraph
from hipserve.target import Target


def compile_hip(source: Source, target: Target) -> bytes:
    if target.backend == "hip":
        from rocm.bindings import hiprtc as library

        prefix, product, option = "hiprtc", "Code", f"--offload-arch={target.name}"
    else:
        from cuda.bindings import nvrtc as library  # type: ignore[no-redef]

        prefix, product, option = "nvrtc", "CUBIN", f"--gpu-architecture={target.name}"

    def function(name: str) -> Callable[..., tuple]:
        return getattr(library, prefix + name)

    def read(program: Any, part: str) -> bytes:
        content = bytearray(function(f"Get{part}Size")(program)[1])
        function(f"Get{part}")(program, content)
        return bytes(content)

    try:
        _, program = function("CreateProgram")(source.text.encode(), b"kernel.hip", 0, [], [])
    except RuntimeError as error:  # both bindings open their library at the first call
        raise UnsupportedGraph(
            f"{source.name} is HIP C++ and needs {prefix} (on AMD, set ROCM_PATH): {error}"
        ) from error
    try:
        if function("CompileProgram")(program, 1, [option.encode()])[0]:
            log = read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
            raise Internal(f"{prefix} cannot compile {source.name} for {target.name}:\n{log}")
        return read(program, product)
    finally:
        function("DestroyProgram")(program.createRef() if target.backend == "hip" else program)
