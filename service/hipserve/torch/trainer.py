"""Runs each whole training step as one plan."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hipserve.client import Client, Plan
from hipserve.errors import HipserveError, InvalidRequest, OutOfMemory, Overloaded
from hipserve.torch import checkpoint
from hipserve.torch.batch import Batch, arguments
from hipserve.torch.compiled import Compiled
from hipserve.torch.optimizers import rules
from hipserve.torch.prefetch import Prefetcher
from hipserve.torch.program import Program, remember
from hipserve.torch.resident import ResidentModel
from hipserve.torch.update import Cohort, Updater, add_slots, slot_name, slots_in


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
        rules(optimizer)  # refuses one that cannot be lowered, before any upload
        self._resident = ResidentModel(client, model, autocast, seed, device, knobs)
        self._state, self._loss_fn, self._accumulate = self._resident.state, loss_fn, accumulate
        self._names = _state_dict_names(model, self._resident.weights)
        unlisted = self._resident.weights.keys() - self._names.values()  # a step may write these buffers too
        self._saved_names = self._names | {f".buffer.{name}": name for name in unlisted}
        self._updater = Updater(optimizer, self._resident.weights, clip_norm)
        self._updater.adopt(self._state)
        self._forward, self._prefetcher = Compiled(self._resident), Prefetcher(self._state)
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
        key = batch.signature, self._resident.modes(), self._updater.form(), updates
        step = self._built.get(key)
        if step is None or not self._updater.hold_together(step.cohorts or []):
            step = remember(self._built, key, self._build(batch, updates))
        feeds = batch.feeds(self._prefetcher.staged())
        feeds["scalars"] = self._updater.scalars(step.cohorts or [])
        return self._send(_Sent(step, batch, step.program.request(feeds, self._resident.seed, self.steps)))

    def prefetch(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The loader's batches, each uploaded during the step before its own."""
        return self._prefetcher(loader)

    def eval(self, inputs: Any) -> Any:
        """The model's output in evaluation mode, on the weights as trained so far."""
        self._settle()
        modes = {module: module.training for module in self._resident.model.modules()}
        args, kwargs = arguments(inputs)
        try:
            self._resident.model.eval()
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
        updater, slots = self._updater, slots_in(self._state)
        tensors = {name: self._state.read(resident) for name, resident in self._saved_names.items()}
        tensors |= {slot_name(*slot): self._state.read(slot_name(*slot)) for slot in slots}
        progress = checkpoint.Progress(
            steps=self.steps,
            seed=self._resident.seed,
            optimizer=type(updater.optimizer).__name__,
            groups=updater.named_groups(),
            counts=dict(updater.counts),
            accumulate=self._accumulate,
            pending=sorted(updater.pending),
            slots=slots,
        )
        checkpoint.write(path, tensors, progress)

    def load(self, path: checkpoint.FilePath) -> None:
        """Also after a failed step or a restart of the service. A file that is refused changes nothing."""
        tensors, progress = checkpoint.read(path)
        state, updater, names = self._state, self._updater, self._saved_names
        slots = {slot_name(*slot): tensors.pop(slot_name(*slot)) for slot in progress.slots}
        what = f"the checkpoint {path}"
        checkpoint.check_fit(what, tensors, {name: state.inputs[resident] for name, resident in names.items()})
        theirs = _setup(progress.optimizer, progress.groups, progress.accumulate)
        ours = _setup(type(updater.optimizer).__name__, updater.named_groups(), self._accumulate)
        checkpoint.check_fit(what, theirs, ours)

        self._failure, self._unanswered = "loading a checkpoint was cut short", None
        weights = {name: state.inputs[name] for name in self._resident.weights}
        state.free()
        state.inputs, self._built = dict(weights), {}
        self._prefetcher.forget()
        self._forward = Compiled(self._resident)
        state.add(weights)
        add_slots(state, progress.slots)
        state.write({resident: tensors[name] for name, resident in names.items()} | slots)
        updater.restore(progress.groups, progress.counts, progress.pending)
        self.steps, self._resident.seed, self._failure = progress.steps, progress.seed, None

    def _build(self, batch: Batch, updates: bool) -> _Step:
        names = [name for name, (_, parameter) in self._updater.members().items() if parameter.requires_grad]
        loss, gradients, written = self._resident.differentiate(batch, self._loss_fn, names, self._accumulate)
        if updates:
            writes, cohorts = self._updater.apply(self._state, {**self._state.inputs, **written}, gradients)
        else:
            writes, cohorts = self._updater.accumulate(self._state, gradients), None
        program = Program(self._state, {"loss": loss}, written | writes, self._resident.knobs)
        return _Step(program, frozenset(gradients), cohorts)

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
        self._unanswered, self.steps = None, self.steps + 1
        self._updater.record(sent.step.learned, sent.step.cohorts)
        return float(self._reply["loss"].item())

    def _settle(self) -> None:
        if self._unanswered:
            self._send(self._unanswered)
        if self._failure:
            raise InvalidRequest(f"the state may be half written, because {self._failure}; load a checkpoint")


def _state_dict_names(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each name of the `state_dict`, that of the resident tensor: they differ where weights are tied."""
    resident = {id(tensor): name for name, tensor in weights.items()}
    entries = model.state_dict(keep_vars=True).items()
    return {name: resident[id(tensor)] for name, tensor in entries if id(tensor) in resident}


def _setup(optimizer: str, groups: list[dict[str, Any]], accumulate: int) -> dict[str, str]:
    places = {
        name: f"in parameter group {position}" for position, group in enumerate(groups) for name in group["params"]
    }
    return {"optimizer": optimizer, "accumulate": str(accumulate), "groups": str(len(groups))} | places
