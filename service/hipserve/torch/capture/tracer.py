"""Lowers each op as PyTorch dispatches it, below autograd and autocast."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from hipserve.errors import UnsupportedGraph
from hipserve.torch.capture.memory import Memory
from hipserve.torch.lowering import LOWERINGS, Call, Refusal
from hipserve.torch.lowering.creation import UNIFORM
from hipserve.torch.values import Constant, Input, Value, cast, constant, reshape, view

aten = torch.ops.aten
Overload = Any  # such as aten.add.Tensor

_CPU = torch.device("cpu")
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_OUT_OF_PLACE = {"normal_": "normal_functional"}
_MOST_SEEDS = 2**31


def _map_all(kind: type, function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies the function to everything of that kind in an op's arguments or results, faster than pytree."""
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, dict):
        return {name: _map_all(kind, function, item) for name, item in argument.items()}
    if isinstance(argument, list | tuple):
        return [_map_all(kind, function, item) for item in argument]
    return argument


def _is_known(argument: Any) -> bool:
    if isinstance(argument, list):
        return all(map(_is_known, argument))
    return isinstance(argument, Constant) or not isinstance(argument, Value)


@cache
def _is_composite(op: Overload) -> bool:
    """Whether it is only another spelling of other ops."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


class Tracer(TorchDispatchMode):
    """Fake tensors work out the shapes. An op whose arguments are all known is evaluated on the spot."""

    def __init__(self, modules: Mapping[torch.nn.Module, str], state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.memory, self.seeds = Memory(), Input((_MOST_SEEDS,), torch.int64, "seeds")
        self.outsiders: dict[torch.Tensor, torch.Tensor] = {}  # real tensors that the code reads, with their fakes
        self._read_only: set[torch.UntypedStorage] = set()
        self._fake_mode = FakeTensorMode()
        self._modules, self._state = modules, {tensor.untyped_storage(): name for name, tensor in state.items()}
        self._draws: dict[int, int] = {}
        self._stack: list[Overload] = []  # the op that the code called, then those that it decomposes into
        self._origins: dict[int, torch.nn.Module | None] = {}  # by the number of an autograd node

    def tensor(self, value: Value, strides: Sequence[int] | None = None) -> torch.Tensor:
        with self._fake_mode:
            fake = torch.empty(value.dims, dtype=value.dtype)
            fake = fake if strides is None else torch.empty_strided(value.dims, strides, dtype=value.dtype)
        self.memory.write(fake, value)
        return fake

    def read(self, tensor: torch.Tensor) -> Value:
        return self.memory.read(self._as_fake(tensor))

    def finish(self) -> None:
        self.seeds.dims = (len(self._draws),)

    def __torch_dispatch__(self, op: Overload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return _CPU
        if (number := torch.autograd._get_sequence_nr() - 1) not in self._origins:
            self._origins[number] = self._running_module()
        self._stack.append(op)
        try:
            return self._trace(op, args, kwargs or {})
        except Refusal as refusal:
            raise UnsupportedGraph(self._explain(refusal)) from None
        finally:
            self._stack.pop()

    def _trace(self, op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return self._constant(args[0]) if not isinstance(args[0], FakeTensor) else args[0]
        name = op._schema.name.removeprefix("aten::")
        args, kwargs = _map_all(torch.Tensor, self._as_fake, (args, kwargs))
        if op.namespace == "prims":
            return self._run_traced(op.overloadpacket.impl_aten, args, kwargs)
        if _is_composite(op):
            return self._run_traced(op.decompose, args, kwargs)
        if name == "unsafe_split":  # recurrent layers write over its parts, and never read the whole again
            return self._run_traced(lambda: [part.clone() for part in aten.split(*args, **kwargs)], (), {})
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            with self._fake_mode:
                return (aten.view.default if name == "_unsafe_view" else op)(*args, **kwargs)
        if op._schema.is_mutable:
            return self._mutate(op, name, args, kwargs)
        values, options = _map_all(torch.Tensor, self.memory.read, (args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if _is_known([*values, *options.values()]) and op.namespace == "aten" and not is_random and name not in UNIFORM:
            real, real_options = _map_all(Constant, lambda value: value.data, (values, options))
            results = _map_all(torch.Tensor, self._constant, op(*real, **real_options))
            return tuple(results) if len(op._schema.returns) > 1 else results
        return self._lower(op, name, args, kwargs, values, options)

    def _lower(
        self, op: Overload, name: str, args: Sequence[Any], kwargs: Any, values: Sequence[Any], options: Any
    ) -> Any:
        if name.startswith("_assert"):
            return None
        if name not in LOWERINGS and _DATA_DEPENDENT.intersection(op.tags):
            raise Refusal("Python would have to see a tensor's data, which a plan keeps on the device; use torch.where")
        if name not in LOWERINGS and (op not in decomposition_table or op in self._stack[:-1]):
            raise Refusal("no graph node computes it")
        try:
            with self._fake_mode:
                out = op(*args, **kwargs)
        except torch._subclasses.fake_tensor.DynamicOutputShapeException:
            raise Refusal("the shape of its result depends on the data; use torch.where or masked_fill") from None
        fakes = [out] if isinstance(out, torch.Tensor) else out
        if not any(fake is not None and fake.numel() for fake in fakes):
            return out
        lowered = NotImplemented
        if name in LOWERINGS:
            call = Call(out, self._seed, lambda position, value: self._store(args[position], value))
            if any(argument.name in ("dim", "dims") for argument in op._schema.arguments):  # a scalar has an axis 0
                values = [reshape(each, [1]) if isinstance(each, Value) and not each.rank else each for each in values]
            lowered = LOWERINGS[name](call, *values, **options)
        if lowered is NotImplemented:
            lowered = _map_all(torch.Tensor, self.read, self._run_traced(decomposition_table[op], args, kwargs))
        for fake, value in zip(fakes, [lowered] if isinstance(lowered, Value) else lowered, strict=True):
            if fake is not None and fake.numel():
                self._store(fake, value)
        return out

    def _mutate(self, op: Overload, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        written = [argument.name for argument in op._schema.arguments if argument.is_write]
        functional = getattr(aten, _OUT_OF_PLACE.get(name, name.removesuffix("_")), None)
        if written not in (["self"], ["out"]) or functional is None or op.namespace != "aten":
            raise Refusal("it writes to its arguments, and has no out-of-place form")
        target = kwargs.pop("out") if written == ["out"] else args[0]
        # The dispatcher leaves defaults out, and the other form may have others: bernoulli_ has 0.5, bernoulli none.
        args = [*args, *(rest.default_value for rest in op._schema.arguments[len(args) :] if not rest.kwarg_only)]
        if name == "copy_":
            functional, args, kwargs = aten.expand, [args[1], target.shape], {}
        result = self._run_traced(functional, args, kwargs)
        if result.shape != target.shape:
            raise Refusal(f"its result has the shape {list(result.shape)}, but its target {list(target.shape)}")
        if target.numel():
            self._store(target, self.read(result))
        return target

    def _run_traced(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            return function(*args, **kwargs)

    def _store(self, tensor: torch.Tensor, value: Value) -> None:
        if tensor.untyped_storage() in self._read_only:
            raise Refusal("it writes to a tensor that is not part of the model; register that as a buffer")
        if tensor.is_complex():
            raise Refusal("its result is complex")
        self.memory.write(tensor, cast(reshape(value, tensor.shape), tensor.dtype))

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if tensor not in self.outsiders:
            if tensor.numel() and (name := self._state.get(tensor.untyped_storage())):
                raise Refusal(f'it reads "{name}" through a reference of its own; get it from the model at each call')
            self.outsiders[tensor] = self._constant(tensor)
            self._read_only.add(self.outsiders[tensor].untyped_storage())
        return self.outsiders[tensor]

    def _constant(self, data: torch.Tensor) -> torch.Tensor:
        return self.tensor(constant(data.detach().to(_CPU, copy=True)))

    def _seed(self) -> Value:
        """Told apart by a draw from PyTorch's generator: activation checkpointing rewinds that to repeat a mask."""
        position = self._draws.setdefault(int(torch.randint(2**62, ())), len(self._draws))
        return view(self.seeds, (), (), position)

    def _running_module(self) -> torch.nn.Module | None:
        frame: Any = sys._getframe()
        while frame:
            if frame.f_code is torch.nn.Module._call_impl.__code__ and frame.f_locals["self"] in self._modules:
                return frame.f_locals["self"]
            frame = frame.f_back
        return None

    def _explain(self, refusal: Refusal) -> str:
        node = torch._C._current_autograd_node()
        module = self._origins.get(node._sequence_nr()) if node else self._running_module()
        if module is None:
            place = "the loss function"
        else:
            place = f'module "{name}"' if (name := self._modules[module]) else "the model"
            place += f" ({type(module).__name__})"
        called, last = self._stack[0], self._stack[-1]
        cause = refusal if called.overloadpacket is last.overloadpacket else f"it needs {last}, and {refusal}"
        return f"cannot lower {called} in {'the gradient of ' * bool(node)}{place}: {cause}"
