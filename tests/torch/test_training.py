"""Training on the service follows PyTorch's own losses and weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import hipserve.torch
from hipserve.planner import draft
from hipserve.target import Target
from hipserve.torch import Trainer
from tests.torch import models
from tests.torch.models import FAMILIES, Task
from tests.torch.oracle import adamw, assert_follows, call, sgd


def batches_of(task, count, size=4):
    return [task.batch(size) for _ in range(count)]


def ops(plan):
    return [op for step in plan.steps for op in step.ops]


@pytest.mark.parametrize("optimize", [sgd, adamw])
@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_follow_pytorch(client, family, optimize):
    task = FAMILIES[family]()
    trainer = assert_follows(client, task, optimize, batches_of(task, 20))
    assert len(trainer.plans) == 1  # though the scheduler changes every step


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_is_as_accurate_as_pytorchs(client, family):
    task = FAMILIES[family]()
    (plan,) = assert_follows(client, task, sgd, batches_of(task, 6, 16), autocast=torch.bfloat16).plans
    assert "BF16" in {port.datatype for port in plan.inputs}


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights, 0.1),
        lambda weights: torch.optim.SGD(weights, torch.tensor(0.01), momentum=0.8, dampening=0.3, maximize=True),
        lambda weights: torch.optim.Adam(weights, 0.01, (0.8, 0.5), weight_decay=0.1, amsgrad=True),
    ],
    ids=["plain", "dampened", "amsgrad"],
)
def test_optimizer_options(client, make):
    task = models.mlp()
    assert_follows(client, task, lambda model: (make(model.parameters()), None), batches_of(task, 6))


@pytest.mark.parametrize(
    "options", [{"clip_norm": 0.3}, {"clip_norm": 1e3}, {"accumulate": 3, "clip_norm": 0.3}], ids=str
)
def test_clipping_and_accumulation(client, options):
    task = models.mlp(nn.BatchNorm1d(16))
    assert_follows(client, task, sgd, batches_of(task, 9, 8), **options)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("make", [models.llama, models.unet])
def test_other_families_follow_pytorch(client, make, autocast):
    task = make()
    assert_follows(client, task, sgd, batches_of(task, 3), autocast=autocast)


def test_an_encoder_that_pytorch_would_run_as_one_op_is_compiled(client):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    result = hipserve.torch.compile(client, model)(x, src_key_padding_mask=padding)
    torch.testing.assert_close(result, model(x, src_key_padding_mask=padding))


def test_a_loss_over_many_classes_stores_nothing_but_the_logits_and_their_gradient(client, monkeypatch):
    rows, classes, graphs, build = 256, 4096, [], client.build
    monkeypatch.setattr(client, "build", lambda graph, **options: graphs.append(graph) or build(graph, **options))
    model = nn.Linear(16, classes, bias=False)
    trainer = Trainer(client, model, torch.optim.SGD(model.parameters()), cross_entropy, autocast=torch.bfloat16)
    trainer.step(torch.randn(rows, 16), torch.randint(classes, (rows,)))
    assert draft(graphs[0], Target.named("sm_90")).plan.workspace_bytes < 2.5 * rows * classes * 2


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU()], ids=["relu", "relu_", "silu"])
def test_an_activations_gradient_normalizes_again(client, activation):
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), activation, nn.Flatten(), nn.Linear(8 * 36, 10)
    task = Task(nn.Sequential(*layers), models.images(8))
    (plan,) = assert_follows(client, task, sgd, batches_of(task, 3)).plans
    assert "batchnorm_inference" in ops(plan)


def test_a_recurrent_model_is_unrolled(client):
    task = models.recurrent()
    (plan,) = assert_follows(client, task, sgd, batches_of(task, 3)).plans
    assert {"rmsnorm", "rmsnorm_backward"} <= set(ops(plan))


def test_a_smaller_last_batch_builds_a_plan_on_the_same_state(client):
    task = models.resnet()
    trainer = assert_follows(client, task, sgd, [task.batch(size) for size in (6, 6, 3, 6, 6, 3)])
    assert len(trainer.plans) == 2


def test_weights_may_be_frozen_thawed_added_and_regrouped_along_the_way(client):
    task = models.mlp(nn.BatchNorm1d(16))
    task.model[0].requires_grad_(False)

    def between(number, model, optimizer):
        model[0].requires_grad_(number in (2, 3, 6, 7))
        model[2].train(number < 4)
        if number == 5:
            optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.05})
        if number == 6:  # the groups keep their sizes
            first, second = (group["params"] for group in optimizer.param_groups)
            first[0], second[0] = second[0], first[0]

    def optimize(model):
        return torch.optim.AdamW(model[:-1].parameters(), 0.01, eps=1e-4), None

    assert_follows(client, task, optimize, batches_of(task, 8, 8), between)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.extra, self.unused = nn.Linear(12, 5), nn.Linear(12, 5), nn.Linear(2, 2)
        self.register_buffer("average", torch.zeros(12))
        self.register_buffer("last", torch.zeros(2, 12))

    def forward(self, x, both):
        self.average = 0.9 * self.average + 0.1 * x.mean(0)
        self.last[1] = x[0]
        return self.shared(x - self.average) + (self.extra(x) if both else 0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameter_without_a_gradient_is_left_alone(client, accumulate):
    choices = [True, False, True, False, False, False, False, True]
    batches = [((torch.randn(4, 12), both), torch.randint(5, (4,))) for both in choices]
    assert_follows(client, Task(Branches(), None), adamw, batches, accumulate=accumulate)


def test_it_carries_on_from_the_optimizers_own_steps(client):
    task = models.mlp()
    optimizer = torch.optim.Adam(task.model.parameters(), 0.01)

    def local_step(inputs, target):
        optimizer.zero_grad()
        cross_entropy(task.model(inputs), target).backward()
        optimizer.step()

    for batch in batches_of(task, 3):
        local_step(*batch)
    trainer = Trainer(client, task.model, optimizer, cross_entropy)
    trainer.step(*(batch := task.batch(4)))
    local_step(*batch)
    torch.testing.assert_close(trainer.state_dict(), task.model.state_dict())


def test_a_loss_may_read_the_weights(client):
    task = models.mlp()
    before = copy.deepcopy(task.model.state_dict())

    def penalty(*_):
        return sum(each.square().sum() for each in task.model.parameters())

    trainer = Trainer(client, task.model, torch.optim.SGD(task.model.parameters(), 0.25), penalty)
    trainer.step(*task.batch(4))
    torch.testing.assert_close(trainer.state_dict(), {name: each / 2 for name, each in before.items()})
    torch.testing.assert_close(task.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_eval_and_compile_answer_as_the_model_does(client, family):
    task = FAMILIES[family]()
    trainer = Trainer(client, task.model, sgd(task.model)[0], task.loss)
    trainer.step(*task.batch(4))
    trainer.sync_to(task.model)
    inputs, _ = task.batch(3)
    evaluated = trainer.eval(inputs)
    assert all(module.training for module in task.model.modules())
    compiled = call(hipserve.torch.compile(client, task.model.eval()), inputs)
    expected = call(task.model, inputs)
    for result in (evaluated, compiled):
        assert type(result) is type(expected)
        torch.testing.assert_close(getattr(result, "logits", result), getattr(expected, "logits", expected))


class Dropped(nn.Module):
    """With a rate of 1 and a loss that sums, a step subtracts the dropout's factors from the weights."""

    def __init__(self, rerun):
        super().__init__()
        self.weights, self.rerun = nn.Parameter(torch.ones(2, 4000)), rerun

    def forward(self, _):
        def dropped(x):
            return nn.functional.dropout(x, 0.25)

        return sum(
            (checkpoint(dropped, row, use_reentrant=False) if self.rerun else dropped(row)).sum()
            for row in self.weights
        )


@pytest.mark.parametrize("rerun", [False, True], ids=["saved", "checkpointed"])
def test_dropout_is_new_in_each_layer_and_step_and_the_same_in_the_gradient(client, rerun):
    def factors(seed):
        model = Dropped(rerun)
        trainer = Trainer(client, model, torch.optim.SGD(model.parameters(), 1), lambda y, _: y, seed=seed)
        weights, found = model.weights.detach(), []
        for _ in range(2):
            loss = trainer.step(0)
            found.append(weights - (following := trainer.state_dict()["weights"]))
            assert loss == pytest.approx((found[-1] * weights).sum().item(), rel=1e-4, abs=0.05)
            weights = following
        return torch.cat(found)

    rows = factors(1)
    kept = rows > 0.5
    torch.testing.assert_close(rows, kept / 0.75)
    torch.testing.assert_close(kept.float().mean(1), torch.full((4,), 0.75), rtol=0, atol=0.03)
    torch.testing.assert_close(torch.corrcoef(rows), torch.eye(4), rtol=0, atol=0.07)
    assert torch.equal(factors(1), rows) and not torch.equal(factors(2), rows)


@pytest.mark.parametrize(
    "family, wanted",
    [
        ("resnet", {"conv_fprop": 6, "conv_dgrad": 5, "conv_wgrad": 6, "batchnorm_backward": 6, "resample_bwd": 1}),
        ("vit", {"sdpa": 2, "sdpa_backward": 2, "layernorm": 5, "layernorm_backward": 5, "gelu_bwd": 2}),
        ("gpt2", {"sdpa": 2, "sdpa_backward": 2, "layernorm_backward": 5, "random": 5}),
    ],
)
def test_layers_become_their_nodes_and_state_is_updated_in_place(client, family, wanted):
    task = models.gpt2(dropout=0.1) if family == "gpt2" else FAMILIES[family]()
    trainer = Trainer(client, task.model, adamw(task.model)[0], task.loss, autocast=torch.bfloat16)
    trainer.step(*task.batch(4))
    (plan,) = trainer.plans
    assert {op: ops(plan).count(op) for op in wanted} == wanted
    copied = [port.name for port in plan.outputs if port.name.removeprefix("next ") not in port.in_place]
    assert copied == ["loss"]


def test_a_batch_may_be_channels_last_resident_or_changed_after_prefetching(client):
    task = models.resnet()
    trainer = Trainer(client, task.model, torch.optim.SGD(task.model.parameters(), 0), task.loss)
    inputs, target = task.batch(4)
    expected = pytest.approx(task.loss(task.model(inputs), target).item(), rel=1e-5)
    channels_last = inputs.to(memory_format=torch.channels_last)
    assert trainer.step(channels_last, target) == expected
    assert trainer.step(client.upload(inputs), client.upload(target)) == expected
    for batch in trainer.prefetch([(channels_last, target)]):
        assert trainer.step(*batch) == expected
    for negated, _ in trainer.prefetch([(-inputs, target)]):
        assert trainer.step(negated.neg_(), target) == expected
