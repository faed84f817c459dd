"""From a step's gradients to the next state: accumulation, clipping and the optimizer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hipserve.errors import UnsupportedGraph
from hipserve.torch.optimizers import Values, rules
from hipserve.torch.state import State
from hipserve.torch.values import Input, Value, concat, full, narrow, pointwise, reduce, replacing, reshape

GRADIENT_SUM = "gradient_sum"

Cohort = tuple[int, list[str]]  # a group's position, and parameters of it that have had equally many updates


def slot_name(slot: str, weight: str) -> str:
    """No `state_dict` has a name that starts with a dot."""
    return f".optimizer.{slot}.{weight}"


def slots_in(state: State) -> list[tuple[str, str]]:
    """The arguments of `slot_name` for each slot that the state has."""
    parts = [name.split(".", 3) for name in state.inputs if name.startswith(".")]
    return [(slot, weight) for _, _, slot, weight in parts]


class Updater:
    """`counts` has the updates of each parameter so far, and `pending` those with an accumulated gradient."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, weights: Mapping[str, torch.Tensor], clip_norm: float | None
    ) -> None:
        self.optimizer, self._clip_norm = optimizer, clip_norm
        self._names = {tensor: name for name, tensor in weights.items()}
        self._precision = torch.float64 if any(t.dtype is torch.float64 for t in self._names) else torch.float32
        self.counts: dict[str, int] = defaultdict(int)
        self.pending: frozenset[str] = frozenset()

    def form(self) -> tuple[object, ...]:
        """All that decides the graph."""
        groups = self.optimizer.param_groups
        learning = [
            (group["maximize"], *[id(each) for each in group["params"] if each.requires_grad]) for group in groups
        ]
        return *rules(self.optimizer), *learning, self.pending

    def members(self) -> dict[str, tuple[int, torch.Tensor]]:
        """The optimizer's parameters by name, each with the position of its group."""
        members = {}
        for position, group in enumerate(self.optimizer.param_groups):
            for parameter in filter(torch.Tensor.numel, group["params"]):
                if (name := self._names.get(parameter)) is None:
                    raise UnsupportedGraph(
                        f"group {position} of the optimizer has a parameter of shape {list(parameter.shape)} "
                        "that is not the model's; make it part of the model"
                    )
                if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                    raise UnsupportedGraph(f'cannot lower the gradient hooks of "{name}"')
                members[name] = position, parameter
        return members

    def named_groups(self) -> list[dict[str, Any]]:
        """`param_groups`, with names for the parameters."""
        members = self.members().items()
        return [
            group | {"params": [name for name, (own, _) in members if own == position]}
            for position, group in enumerate(self.optimizer.param_groups)
        ]

    def restore(self, groups: list[dict[str, Any]], counts: Mapping[str, int], pending: Iterable[str]) -> None:
        for group, saved in zip(self.optimizer.param_groups, groups, strict=True):
            group |= {key: tuple(each) if key == "betas" else each for key, each in saved.items() if key != "params"}
        self.counts, self.pending = defaultdict(int, counts), frozenset(pending)

    def record(self, learned: frozenset[str], cohorts: list[Cohort] | None) -> None:
        """A step is done. Without cohorts, it only added up the gradients of `learned`."""
        self.pending = self.pending | learned if cohorts is None else frozenset()
        for _, names in cohorts or []:
            self.counts.update(dict.fromkeys(names, self.counts[names[0]] + 1))
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns that it comes first

    def adopt(self, state: State) -> None:
        """Carries on from steps that the optimizer has taken itself."""
        taken: dict[tuple[str, str], torch.Tensor] = {}
        for name, (_, parameter) in self.members().items():
            slots = dict(self.optimizer.state.get(parameter, {}))
            self.counts[name] = int(slots.pop("step", len(slots)))
            taken |= {(slot, name): tensor for slot, tensor in slots.items() if tensor is not None}
        add_slots(state, taken)
        state.write({slot_name(*key): tensor for key, tensor in taken.items()})

    def accumulate(self, state: State, gradients: Values) -> Values:
        add_slots(state, [(GRADIENT_SUM, name) for name in gradients])
        return {
            slot_name(GRADIENT_SUM, name): state.inputs[slot_name(GRADIENT_SUM, name)] + each
            for name, each in gradients.items()
        }

    def apply(self, state: State, weights: Values, gradients: Values) -> tuple[Values, list[Cohort]]:
        """The next values of the state, and the cohorts that `scalars` needs."""
        writes, gradients = {}, dict(gradients)
        for name in sorted(self.pending):
            total = state.inputs[slot_name(GRADIENT_SUM, name)]
            gradients[name] = total + gradients[name] if name in gradients else total
            writes[slot_name(GRADIENT_SUM, name)] = replacing(total, full((), 0, total.dtype))
        if self._clip_norm is not None:
            gradients = _clipped(gradients, self._clip_norm)
        members, forms, alike = self.members(), rules(self.optimizer), defaultdict(list)
        for name in gradients:
            alike[members[name][0], self.counts[name]].append(name)
        cohorts = [(position, names) for (position, _), names in alike.items()]
        add_slots(state, [(slot, name) for at, names in cohorts for name in names for slot in forms[at].slots])
        vector, offset = Input(self.scalars(cohorts).shape, self._precision, "scalars"), 0
        for position, names in cohorts:
            rule, group = forms[position], self.optimizer.param_groups[position]
            keys = enumerate(rule.scalars(group, 1), offset)
            scalars = {key: reshape(narrow(vector, 0, at, 1), ()) for at, key in keys}
            offset += len(scalars)
            for name in names:
                gradient = gradients[name] * -1 if group["maximize"] else gradients[name]
                slots: Values = {slot: state.inputs[slot_name(slot, name)] for slot in rule.slots}
                writes[name] = rule.update(weights[name], gradient, slots, scalars)
                writes |= {slot_name(slot, name): value for slot, value in slots.items()}
        return writes, cohorts

    def hold_together(self, cohorts: list[Cohort]) -> bool:
        """Another plan may have updated only part of a cohort."""
        return all(len(set(map(self.counts.__getitem__, names))) == 1 for _, names in cohorts)

    def scalars(self, cohorts: list[Cohort]) -> np.ndarray:
        forms, groups = rules(self.optimizer), self.optimizer.param_groups
        tables = [forms[at].scalars(groups[at], self.counts[names[0]] + 1) for at, names in cohorts]
        numbers = [float(number) for table in tables for number in table.values()]
        return np.array(numbers, np.float64 if self._precision is torch.float64 else np.float32)


def add_slots(state: State, slots: Iterable[tuple[str, str]]) -> None:
    """Zeros that lie as their parameter does, for each pair of a slot and a parameter that has none yet."""
    wanted = {slot_name(slot, weight): state.inputs[weight] for slot, weight in slots}
    missing = {name: like for name, like in wanted.items() if name not in state.inputs}
    state.add({name: replace(like, name=f"state {name}", shadow=None) for name, like in missing.items()})


def _clipped(gradients: Values, most: float) -> Values:
    """As `torch.nn.utils.clip_grad_norm_`."""
    norms = [reshape(reduce("NORM2", each, range(each.rank), torch.float32), [1]) for each in gradients.values()]
    total: Value = reshape(reduce("NORM2", concat(norms, 0), [0]), ())
    factor = pointwise("MIN_OP", most / (total + 1e-6), 1.0)
    return {name: gradient * factor for name, gradient in gradients.items()}
