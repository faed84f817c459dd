"""Runs each whole training step as one plan."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hipserve.client import Client, Plan
from hipserve.errors import HipserveError, InvalidRequest, OutOfMemory, Overloaded, UnsupportedGraph
from hipserve.torch import checkpoint
from hipserve.torch.batch import Batch, arguments
from hipserve.torch.compiled import Compiled, Remote
from hipserve.torch.optimizers import rules
from hipserve.torch.prefetch import Prefetcher
from hipserve.torch.program import Program, remember
from hipserve.torch.update import Cohort, Updater, add_slots, slot_name
from hipserve.torch.values import Value


class _Step(NamedTuple):
    program: Program
    learned: frozenset[str]  # the parameters that get a gradient
    cohorts: list[Cohort] | None  # None if it only accumulates


class _Sent(NamedTuple):
    step: _Step
    batch: Batch
    request: Callable[..., Any]


class Trainer:
    """The weights and the optimizer's state move to the device. The model keeps its own until `sync_to`."""

    def __init__(
        self,
        client: Client,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        *,
        autocast: torch.dtype | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        seed: int | None = None,
        device: str | None = None,
        knobs: Mapping[str, int] = {},
    ) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise InvalidRequest(f"accumulate is {accumulate!r}; it must be a count of batches, 1 or more")
        if clip_norm is not None and not clip_norm > 0:
            raise InvalidRequest(f"clip_norm is {clip_norm!r}; it must be positive, or None")
        rules(optimizer)
        self._remote = Remote(client, model, autocast, seed, device, knobs)
        self._state, self._loss_fn, self._accumulate = self._remote.state, loss_fn, accumulate
        self._names = _resident_names(model, self._remote.weights)
        unlisted = self._remote.weights.keys() - self._names.values()  # a step may write these buffers too
        self._saved_names = self._names | {f".buffer.{name}": name for name in unlisted}
        self._updater = Updater(optimizer, self._remote.weights, clip_norm)
        self._updater.adopt(self._state)
        self._forward, self._prefetcher = Compiled(self._remote), Prefetcher(self._state)
        self._built: dict[Hashable, _Step] = {}
        self._unanswered: _Sent | None = None
        self._failure: str | None = None
        self.steps = 0
        self.timed = False  # whether `timings` has the device's own time, which costs a little
        self._reply: Any = None

    @property
    def plans(self) -> list[Plan]:
        """Those of the training steps, oldest first."""
        return [step.program.plan for step in self._built.values()]

    @property
    def timings(self) -> dict[str, float]:
        """The service's seconds for the last step."""
        return self._reply.timings if self._reply else {}

    def step(self, inputs: Any, target: Any = None) -> float:
        """Returns `loss_fn(model(inputs), target)`. After a lost connection, call it again with the same tensors."""
        batch = Batch((*arguments(inputs), dict(target) if isinstance(target, Mapping) else target))
        if self._unanswered and list(map(id, self._unanswered.batch.leaves)) == list(map(id, batch.leaves)):
            return self._send(self._unanswered)
        self._settle()
        updates = (self.steps + 1) % self._accumulate == 0
        key = batch.signature, self._remote.modes(), self._updater.form(), updates
        if key not in self._built or not self._updater.hold_together(self._built[key].cohorts or []):
            remember(self._built, key, self._build(batch, updates))
        step, feeds = self._built[key], batch.feeds(self._prefetcher.staged())
        feeds["scalars"] = self._updater.scalars(step.cohorts or [])
        return self._send(_Sent(step, batch, step.program.request(feeds, self._remote.seed, self.steps)))

    def prefetch(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The loader's batches, each uploaded during the step before its own."""
        return self._prefetcher(loader)

    def eval(self, inputs: Any) -> Any:
        """The model's output in evaluation mode, on the weights as trained so far."""
        self._settle()
        modes = {module: module.training for module in self._remote.model.modules()}
        args, kwargs = arguments(inputs)
        try:
            self._remote.model.eval()
            return self._forward(*args, **kwargs)
        finally:
            for module, training in modes.items():
                module.training = training

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The model's, as trained so far."""
        self._settle()
        return {name: self._state.read(resident) for name, resident in self._names.items()}

    def sync_to(self, model: torch.nn.Module) -> None:
        """Copies the trained weights and buffers into this model, or into another of its shape."""
        trained, own = self.state_dict(), model.state_dict()
        filled = {name: each for name, each in own.items() if isinstance(each, torch.Tensor) and each.numel()}
        checkpoint.check_fit("the model", filled, trained)
        model.load_state_dict(own | trained)

    def save(self, path: checkpoint.FilePath) -> None:
        self._settle()
        updater, weights = self._updater, self._remote.weights
        slots = [tuple(name.split(".", 3)[2:]) for name in self._state.inputs if name not in weights]
        tensors = {name: self._state.read(resident) for name, resident in self._saved_names.items()}
        tensors |= {slot_name(*slot): self._state.read(slot_name(*slot)) for slot in slots}
        groups = [
            group | {"params": names}
            for group, names in zip(updater.optimizer.param_groups, self._groups(), strict=True)
        ]
        progress = checkpoint.Progress(
            self.steps,
            self._remote.seed,
            type(updater.optimizer).__name__,
            groups,
            dict(updater.counts),
            self._accumulate,
            sorted(updater.pending),
            slots,  # type: ignore[arg-type]
        )
        checkpoint.write(path, tensors, progress)

    def load(self, path: checkpoint.FilePath) -> None:
        """Also after a failed step or a restart of the service. A file that is refused changes nothing."""
        tensors, progress = checkpoint.read(path)
        state, updater, names = self._state, self._updater, self._saved_names
        slots = {slot_name(*slot): tensors.pop(slot_name(*slot)) for slot in progress.slots}
        what = f"the checkpoint {path}"
        checkpoint.check_fit(what, tensors, {name: state.inputs[resident] for name, resident in names.items()})
        theirs = _setup(progress.optimizer, [group["params"] for group in progress.groups], progress.accumulate)
        checkpoint.check_fit(what, theirs, _setup(type(updater.optimizer).__name__, self._groups(), self._accumulate))

        self._failure, self._unanswered = "loading a checkpoint was cut short", None
        weights = {name: state.inputs[name] for name in self._remote.weights}
        state.free()
        state.inputs, self._built = dict(weights), {}
        self._prefetcher.forget()
        self._forward = Compiled(self._remote)
        state.add(weights)
        add_slots(state, progress.slots)
        state.write({resident: tensors[name] for name, resident in names.items()} | slots)
        for group, saved in zip(updater.optimizer.param_groups, progress.groups, strict=True):
            group |= {key: tuple(each) if key == "betas" else each for key, each in saved.items() if key != "params"}
        updater.counts, updater.pending = defaultdict(int, progress.counts), frozenset(progress.pending)
        self.steps, self._remote.seed, self._failure = progress.steps, progress.seed, None

    def _groups(self) -> list[list[str]]:
        members, groups = self._updater.members(), range(len(self._updater.optimizer.param_groups))
        return [[name for name, (position, _) in members.items() if position == group] for group in groups]

    def _build(self, batch: Batch, updates: bool) -> _Step:
        loss, gradients, written = self._differentiate(batch)
        if updates:
            writes, cohorts = self._updater.apply(self._state, {**self._state.inputs, **written}, gradients)
        else:
            writes, cohorts = self._updater.accumulate(self._state, gradients), None
        program = Program(self._state, {"loss": loss}, written | writes, self._remote.knobs)
        return _Step(program, frozenset(gradients), cohorts)

    def _differentiate(self, batch: Batch) -> tuple[Value, dict[str, Value], dict[str, Value]]:
        """The loss, the gradients by parameter, and the state that the forward pass wrote."""
        remote, capture = self._remote, self._remote.capture()
        args, kwargs, target = batch.fakes(capture.tracer)
        names = [name for name, (_, parameter) in self._updater.members().items() if parameter.requires_grad]

        def forward_and_backward() -> tuple[torch.Tensor, Iterable[torch.Tensor | None]]:
            with torch.enable_grad():
                with remote.autocast():
                    loss = self._loss_fn(remote.model(*args, **kwargs), target)
                if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                    raise InvalidRequest(
                        f"loss_fn gave {checkpoint.describe(loss)}; it must give a tensor of one number"
                    )
                if not (names and loss.requires_grad):
                    return loss, [None] * len(names)
                parameters = [capture.weights[name] for name in names]
                return loss, torch.autograd.grad(loss / self._accumulate, parameters, allow_unused=True)

        loss, found = capture.run(forward_and_backward)
        gradients = {
            name: capture.tracer.read(each) for name, each in zip(names, found, strict=True) if each is not None
        }
        if not gradients:
            raise UnsupportedGraph("the loss depends on no parameter of the optimizer that requires a gradient")
        return capture.tracer.read(loss), gradients, capture.written()

    def _send(self, sent: _Sent) -> float:
        """If no answer comes, the step stays unanswered: sending it again is safe."""
        self._unanswered = sent
        try:
            self._reply = sent.request(timed=self.timed)
        except HipserveError as error:
            self._unanswered = None
            if not isinstance(error, Overloaded | OutOfMemory):  # those two promise that nothing was written
                self._failure = f"step {self.steps + 1} failed ({error})"
            raise
        updater, step = self._updater, sent.step
        self._unanswered, self.steps = None, self.steps + 1
        updater.pending = updater.pending | step.learned if step.cohorts is None else frozenset()
        for _, names in step.cohorts or []:
            updater.counts.update(dict.fromkeys(names, updater.counts[names[0]] + 1))
        updater.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns that it comes first
        return float(self._reply["loss"].item())

    def _settle(self) -> None:
        if self._unanswered:
            self._send(self._unanswered)
        if self._failure:
            raise InvalidRequest(f"the state may be half written, because {self._failure}; load a checkpoint")


def _resident_names(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each name of the `state_dict`, that of the resident tensor: they differ where weights are tied."""
    resident = {id(tensor): name for name, tensor in weights.items()}
    entries = model.state_dict(keep_vars=True).items()
    return {name: resident[id(tensor)] for name, tensor in entries if id(tensor) in resident}


def _setup(optimizer: str, groups: list[list[str]], accumulate: int) -> dict[str, str]:
    places = {name: f"in parameter group {position}" for position, names in enumerate(groups) for name in names}
    return {"optimizer": optimizer, "accumulate": str(accumulate), "groups": str(len(groups))} | places
