"""The update rules of torch.optim, which reads numbers on the host and so cannot be traced.

A rule has a `form`, which decides the graph, and `scalars`, which travel with each step.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hipserve.errors import UnsupportedGraph
from hipserve.torch.values import Value, pointwise

Group = Mapping[str, Any]
Values = dict[str, Value]


class Sgd(NamedTuple):
    decays: bool
    has_momentum: bool
    nesterov: bool

    @staticmethod
    def of(group: Group) -> "Sgd":
        return Sgd(bool(group["weight_decay"]), bool(group["momentum"]), bool(group["nesterov"]))

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.has_momentum

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        gain = 1 if step == 1 else 1 - group["dampening"]  # the first gradient becomes the buffer as it is
        return {"rate": group["lr"], "decay": group["weight_decay"], "momentum": group["momentum"], "gain": gain}

    def update(self, weight: Value, gradient: Value, slots: Values, scalars: Values) -> Value:
        if self.decays:
            gradient += weight * scalars["decay"]
        if self.has_momentum:
            velocity = slots["momentum_buffer"] * scalars["momentum"] + gradient * scalars["gain"]
            slots["momentum_buffer"] = velocity
            gradient = gradient + velocity * scalars["momentum"] if self.nesterov else velocity
        return weight - gradient * scalars["rate"]


class Adam(NamedTuple):
    decays: bool
    decoupled: bool
    amsgrad: bool

    @staticmethod
    def of(group: Group) -> "Adam":
        return Adam(bool(group["weight_decay"]), bool(group["decoupled_weight_decay"]), bool(group["amsgrad"]))

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *("max_exp_avg_sq",) * self.amsgrad)

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        rate, (first, second) = float(group["lr"]), map(float, group["betas"])
        return {
            "rate": rate / (1 - first**step),
            "decay": 1 - rate * group["weight_decay"] if self.decoupled else group["weight_decay"],
            "first_gain": 1 - first,
            "second_kept": second,
            "second_gain": 1 - second,
            "correction": 1 / math.sqrt(1 - second**step),
            "epsilon": group["eps"],
        }

    def update(self, weight: Value, gradient: Value, slots: Values, scalars: Values) -> Value:
        if self.decays and self.decoupled:
            weight *= scalars["decay"]
        elif self.decays:
            gradient += weight * scalars["decay"]
        slots["exp_avg"] += (gradient - slots["exp_avg"]) * scalars["first_gain"]
        square = slots["exp_avg_sq"] * scalars["second_kept"] + gradient * scalars["second_gain"] * gradient
        slots["exp_avg_sq"] = square
        if self.amsgrad:
            square = slots["max_exp_avg_sq"] = pointwise("MAX_OP", slots["max_exp_avg_sq"], square)
        spread = pointwise("SQRT", square) * scalars["correction"] + scalars["epsilon"]
        return weight - slots["exp_avg"] / spread * scalars["rate"]


Rule = Sgd | Adam
_RULES: dict[type, type[Rule]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}


def rules(optimizer: torch.optim.Optimizer) -> list[Rule]:
    """One for each parameter group, as it stands."""
    if (kind := _RULES.get(type(optimizer))) is None:
        name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
        raise UnsupportedGraph(f"cannot lower the optimizer {name}; use torch.optim's SGD, Adam or AdamW")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise UnsupportedGraph(f"cannot lower the step hooks of the optimizer {type(optimizer).__name__}")
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise UnsupportedGraph(f"cannot lower differentiable=True of the optimizer {type(optimizer).__name__}")
    return [kind.of(group) for group in optimizer.param_groups]
