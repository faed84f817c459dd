"""Triton ahead of time. This runs the backend's stages itself: `triton.compile` would write each to a disk cache."""

import dataclasses
from typing import Any

from msgspec.structs import replace
from triton import knobs
from triton._C.libtriton import amd, ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.language import constexpr

from hipserve.engines.contract import Source
from hipserve.engines.toolchain.code_object import describe
from hipserve.engines.toolchain.ptx import pair_float64_products, unpack_integers, wait_for_predecessor
from hipserve.errors import Internal, UnsupportedGraph
from hipserve.target import Binary, Target
from hipserve.triton_source import LANGUAGE_LOCK, define

ADDED_POINTERS = 2  # Triton ends every parameter list with global scratch and profiling scratch

knobs.compilation.disable_line_info = True  # it would put the installation's paths into binaries
# This pass crashes at random, on about one attention kernel in a few hundred. Skipping it hardly changes the code.
amd.passes.ttgpuir.add_fold_true_cmpi = lambda manager: None


def compile_triton(source: Source, target: Target) -> tuple[Binary, str]:
    """The binary and its assembly."""
    function = define(source.text, source.name)
    names = [name for name in function.arg_names if name not in source.constants]
    scratch_pointers = len(source.signature) - len(names)
    if scratch_pointers not in (0, 1):
        raise Internal(f"{source.name} takes {names}, which the signature {source.signature} does not match")
    program = _program(function, dict(zip(names, source.signature, strict=False)), source)
    options = {"num_warps": source.block // target.warp_size, "enable_fp_fusion": True, **source.options}
    while True:
        metadata, products = _run_stages(program, target, options)
        if metadata["shared"] <= target.shared_bytes:
            break
        if metadata["num_stages"] <= 1:
            raise UnsupportedGraph(
                f"{source.name} needs {metadata['shared']} bytes of shared memory; "
                f"{target.name} has {target.shared_bytes}"
            )
        options["num_stages"] = metadata["num_stages"] - 1
    if metadata.get("global_scratch_size") and not scratch_pointers:
        raise Internal(f"{source.name} needs {metadata['global_scratch_size']} bytes of scratch for each program")
    assembly, image = products
    binary = describe(source, target, image, metadata["shared"], ADDED_POINTERS - scratch_pointers)
    block = metadata["num_warps"] * target.warp_size
    return replace(binary, name=metadata["name"], block=block, starts_early=target.overlaps_launches), assembly


def _program(function: Any, kinds: dict[str, str], source: Source) -> ASTSource:
    signature, promises = {}, {}
    for position, name in enumerate(function.arg_names):
        signature[name], _, multiple = kinds.get(name, "constexpr").partition(":")
        if multiple:
            promises[(position,)] = [["tt.divisibility", int(multiple)]]
    constants = {name: _constant(value) for name, value in source.constants.items()}
    return ASTSource(function, signature, constants, promises)


def _constant(value: Any) -> Any:
    """A frozen dataclass can be a constant. Its fields have to be marked as constants too."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return dataclasses.replace(value, **{name: constexpr(_constant(field)) for name, field in vars(value).items()})


def _run_stages(program: ASTSource, target: Target, settings: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Stops early where the kernel turns out not to fit shared memory."""
    architecture = target.name if target.backend == "hip" else int(target.name.removeprefix("sm_"))
    gpu = GPUTarget(target.backend, architecture, target.warp_size)
    backend = make_backend(gpu)
    options = backend.parse_options(dict(settings))
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, program.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with LANGUAGE_LOCK:
        functions = backend.get_codegen_implementation(options)
        products = [program.make_ir(gpu, options, functions, backend.get_module_map(), context)]
    metadata = {"target": gpu, **vars(options)}
    for name, stage in stages.items():
        product = stage(products[-1], metadata)
        if name == "ptx":
            product = unpack_integers(wait_for_predecessor(product) if target.overlaps_launches else product)
            product = pair_float64_products(product) if target.name == "sm_90" else product
        products.append(product)
        if metadata.get("shared", 0) > target.shared_bytes:
            break
    return metadata, products[-2:]
