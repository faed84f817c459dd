"""Makes `@triton.jit` functions callable for a while, with the meaning that the compiler gives them.

Triton's own switch, TRITON_INTERPRET, holds for a whole process, which then cannot compile.
"""

import ast
import builtins
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from hipserve.runtime.device import DeviceFault
from hipserve.runtime.interpreter.builder import BUILDER, numbers, rounded
from hipserve.triton_source import LANGUAGE_LOCK

ABSENT = object()
SHORTCUTS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}

interpreter.interpreter_builder = interpreter.interpreter_semantic.builder = BUILDER


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    if not data.ndim:
        return tl.tensor(TensorHandle(data.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _range(*bounds: Any, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """The counter of a loop is a tensor, as wide as its widest bound."""
    bounds = bounds if step is None else (*(0, *bounds)[-2:], step)
    tensors = [interpreter.interpreter_semantic.to_tensor(bound) for bound in bounds]
    wide = any(bound.dtype.int_bitwidth == 64 for bound in tensors)
    stored, dtype = (np.int64, tl.int64) if wide else (np.int32, tl.int32)
    return (_tensor(np.array(index, stored), dtype) for index in range(*(each.handle.data.item() for each in tensors)))


def _extreme(name: str, *values: Any, **options: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return functools.reduce(functools.partial(getattr(tl, f"{name}imum"), **options), values)
    return getattr(builtins, name)(*values)


def _combine(function: Any, left: list[np.ndarray], right: list[np.ndarray], dtypes: list[Any]) -> list[np.ndarray]:
    result = function(*map(_tensor, left + right, dtypes * 2))
    return [part.handle.data for part in (result if isinstance(result, tuple) else (result,))]


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """As a tree over whole blocks; Triton's calls `combine_fn` for each element."""
    if not isinstance(input, tuple | tl.tuple):
        return _reduce((input,), axis, combine_fn, keep_dims)[0]
    axis, dtypes, rank = tl.core._unwrap_if_constexpr(axis), [part.dtype for part in input], len(input[0].shape)
    axes = tuple(range(rank)) if axis is None else (axis,)
    if combine_fn.__module__ == tl.standard.__name__ and (shortcut := SHORTCUTS.get(combine_fn.__name__)):
        parts = [rounded(np.asarray(shortcut.reduce(numbers(input[0].handle), axes)), dtypes[0]).data]
    else:
        parts = [part.handle.data.ravel() if axis is None else np.moveaxis(part.handle.data, axis, 0) for part in input]
        while len(parts[0]) > 1:
            parts = _combine(combine_fn, [part[::2] for part in parts], [part[1::2] for part in parts], dtypes)
        parts = [part[0, ...] for part in parts]
    return tuple(map(_tensor, [np.expand_dims(part, axes) if keep_dims else part for part in parts], dtypes))


def _multiple_of(input: Any, values: Any, **_: Any) -> Any:
    """The compiler trusts this hint. That about a scalar can be checked."""
    if isinstance(input, tl.tensor) and not input.shape and (value := input.handle.data.item()) % int(values):
        raise DeviceFault(f"{value} is declared a multiple of {values}")
    return input


def _max_contiguous(input: Any, values: Any, **_: Any) -> Any:
    """The compiler trusts this one too: it works out a run's addresses from its first."""
    step = input.dtype.element_ty.itemsize if input.dtype.is_ptr() else 1
    for axis, run in enumerate(np.atleast_1d(values)):
        along = np.moveaxis(input.handle.data, axis, -1)
        if (np.diff(along.reshape(-1, min(int(run), along.shape[-1]))) != step).any():
            raise DeviceFault(f"axis {axis} is declared contiguous in runs of {int(run)}, and is not")
    return input


def _logical(name: str, left: Any, right: Callable[[], Any]) -> Any:
    if isinstance(left, tl.tensor):
        return getattr(left, f"logical_{name}")(right())
    return right() if bool(left) == (name == "and") else left


class _Rewriter(interpreter.ASTTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """`and` and `or` work on each element of a tensor."""
        name = ast.Constant("and" if isinstance(node.op, ast.And) else "or")
        result, *rest = map(self.visit, node.values)
        for value in rest:
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)
            result = ast.Call(ast.Name("_logical", ast.Load()), [name, result, later], [])
        return ast.copy_location(result, node)


_BUILTINS = {
    "range": _range,
    "min": functools.partial(_extreme, "min"),
    "max": functools.partial(_extreme, "max"),
    "_logical": _logical,
}
_rewritten: weakref.WeakKeyDictionary[Callable, Callable] = weakref.WeakKeyDictionary()


def _call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    if function.fn not in _rewritten:
        tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(function.src)))
        above = next(index for index, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
        ast.increment_lineno(tree, function.starting_line_number + above - 1)
        namespace = vars(interpreter) | _BUILTINS | function.get_capture_scope()
        exec(compile(tree, function.fn.__code__.co_filename, "exec", dont_inherit=True), namespace)
        _rewritten[function.fn] = namespace[function.fn.__name__]
    return _rewritten[function.fn](*args, **kwargs)


def _method(function: JITFunction, tensor: Any, _owner: type | None = None) -> Any:
    return function if tensor is None else MethodType(function, tensor)


@functools.cache
def _replacements() -> dict[tuple[Any, str], Any]:
    """Triton's, noted once because it finds them slowly, and ours on top."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    replacements = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    ours = {"range": _range, "reduce": _reduce, "multiple_of": _multiple_of, "max_contiguous": _max_contiguous}
    replacements |= {(module, name): function for module in (tl, tl.core) for name, function in ours.items()}
    return replacements | {
        (tl.tensor, "reduce"): _reduce,
        (JITFunction, "__call__"): _call,
        (JITFunction, "__get__"): _method,
    }


@contextmanager
def interpreted() -> Iterator[None]:
    with LANGUAGE_LOCK:
        originals = {(owner, name): vars(owner).get(name, ABSENT) for owner, name in _replacements()}
        for (owner, name), replacement in _replacements().items():
            setattr(owner, name, replacement)
        try:
            yield
        finally:
            for (owner, name), original in originals.items():
                if original is ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
