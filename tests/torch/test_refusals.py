"""What cannot be lowered is an error before the first step, which names it and its module."""

import random

import pytest
import torch
from torch import nn

from hipserve import InvalidRequest, UnsupportedGraph
from hipserve.torch import Trainer
from tests.torch import models

TALLY = torch.zeros(())


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.hidden = function, nn.Parameter(torch.ones(16)), torch.zeros(16)
        self.kept = [self.weight]

    def forward(self, x):
        return self.function(self, x)


class ScansItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        return gradient.cummax(1).values


def remember(module, x):
    module.hidden = module.hidden + x.detach().mean(0)
    return x + module.hidden


PLACE = r'module "2" \(Custom\)'
FAULTS = {
    "op": (lambda _, x: x.cummax(1).values, f"aten.cummax.* in {PLACE}: no graph node"),
    "gradient": (lambda _, x: ScansItsGradient.apply(x), f"aten.cummax.* in the gradient of {PLACE}"),
    "option": (lambda _, x: nn.functional.max_pool1d(x, 3, 1, 1, 2), f"max_pool.* in {PLACE}: its dilation is"),
    "bag": (
        lambda _, x: nn.functional.embedding_bag((x > 0).long(), x, mode="max"),
        f'embedding_bag.* in {PLACE}: .* "sum" and "mean"',
    ),
    "reflection": (
        lambda _, x: nn.functional.grid_sample(x[None, None], x.view(1, 4, 8, 2), "bilinear", "reflection", False),
        f'grid_sampler.* in {PLACE}: its padding_mode is "reflection"',
    ),
    "integer-power": (lambda _, x: 3 ** x.long(), f"aten.pow.* in {PLACE}: .* make the base a float"),
    "branch": (lambda _, x: x if x.sum() > 0 else -x, f"in {PLACE}: Python would have to see"),
    "mask": (lambda _, x: x + x[x > 0].sum(), f"aten.index.* in {PLACE}: .* depends on the data"),
    "outside-write": (lambda _, x: x + TALLY.add_(x.detach().sum()), f"in {PLACE}: .* register that as a buffer"),
    "own-reference": (lambda module, x: x * module.kept[0], f'in {PLACE}: it reads "2.weight" through a reference'),
    "hidden-state": (remember, 'carries "2.hidden" from call to call'),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_model_that_cannot_be_lowered(client, name):
    function, message = FAULTS[name]
    task = models.mlp(Custom(function))
    trainer = Trainer(client, task.model, torch.optim.SGD(task.model.parameters(), 0.1), task.loss)
    with pytest.raises(UnsupportedGraph, match=message):
        trainer.step(*task.batch(4))
    assert trainer.steps == 0
    torch.testing.assert_close(trainer.state_dict(), task.model.state_dict(), rtol=0, atol=0)
    assert type(task.model[2].hidden) is torch.Tensor and type(task.model[2].weight) is nn.Parameter


def hooked(weights):
    weights[0].register_hook(torch.neg)
    return torch.optim.SGD(weights)


@pytest.mark.parametrize(
    "optimize, options, message",
    [
        (torch.optim.RMSprop, {}, "the optimizer torch.optim.rmsprop.RMSprop; use"),
        (lambda weights: torch.optim.Adam(weights, differentiable=True), {}, "differentiable=True"),
        (lambda _: torch.optim.SGD([torch.ones(3, 7)]), {}, r"shape \[3, 7\] that is not the model's"),
        (hooked, {}, 'gradient hooks of "0.weight"'),
        (torch.optim.SGD, {"autocast": torch.float16}, "autocast is torch.float16"),
        (torch.optim.SGD, {"accumulate": 0}, "accumulate is 0"),
        (torch.optim.SGD, {"clip_norm": -1.0}, "clip_norm is -1.0"),
    ],
)
def test_an_optimizer_or_an_option_that_cannot(client, optimize, options, message):
    task = models.mlp()
    with pytest.raises((UnsupportedGraph, InvalidRequest), match=message):
        Trainer(client, task.model, optimize(list(task.model.parameters())), task.loss, **options)


@pytest.mark.parametrize(
    "loss, inputs, message",
    [
        (lambda y, _: y.median(), torch.ones(4, 12), "aten.median.* in the loss function"),
        (lambda y, _: y, torch.ones(4, 12), r"loss_fn gave torch.float32 \[4, 5\]"),
        (lambda y, _: y.detach().sum(), torch.ones(4, 12), "depends on no parameter"),
        (lambda y, _: y.sum(), torch.ones(0, 12), "a batch cannot be empty"),
        (lambda y, _: y.sum(), torch.ones(4, 12).numpy(), "an argument is a ndarray"),
    ],
)
def test_a_loss_or_a_batch_that_cannot(client, loss, inputs, message):
    model = models.mlp().model
    with pytest.raises((UnsupportedGraph, InvalidRequest), match=message):
        Trainer(client, model, torch.optim.SGD(model.parameters()), loss).step(inputs)


def test_a_loader_that_reuses_its_tensors_is_refused(client):
    task = models.mlp()
    trainer, (inputs, target) = (
        Trainer(client, task.model, torch.optim.SGD(task.model.parameters()), task.loss),
        task.batch(4),
    )
    with pytest.raises(InvalidRequest, match="writes each batch over the one before"):
        next(trainer.prefetch((inputs.normal_(), target) for _ in range(2)))


def test_randomness_of_the_host_is_warned_of(client):
    task = models.mlp(Custom(lambda _, x: x * random.random()))
    with pytest.warns(UserWarning, match="drew from `random`"):
        Trainer(client, task.model, torch.optim.SGD(task.model.parameters()), task.loss).step(*task.batch(4))
