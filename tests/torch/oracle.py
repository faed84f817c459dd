"""PyTorch's own training loop, in float64 to tell what is right and in float32 to tell what rounding costs."""

import copy

import torch
from torch.utils._pytree import tree_map_only

from hipserve.torch import Trainer


def sgd(model, pace=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01, nesterov=True)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.02 * pace, total_steps=25
    )  # it moves momentum too


def adamw(model, pace=1):
    matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 5e-4 * pace}]
    # The gradient of a key bias is rounding noise alone, which a tiny epsilon would blow up to full steps.
    optimizer = torch.optim.AdamW(groups, 1e-3 * pace, eps=1e-4, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 25)


def nothing(*_):
    pass


def moved(tree, dtype, device="cpu"):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), tree)


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs if isinstance(inputs, tuple) else [inputs])


def train_locally(
    task, optimize, batches, dtype, between=nothing, device="cpu", autocast=None, clip_norm=None, accumulate=1
):
    model, losses = copy.deepcopy(task.model).to(device, dtype), []
    optimizer, scheduler = optimize(model)
    for number, (inputs, target) in enumerate(moved(batches, dtype, device), 1):
        with torch.autocast(device, autocast, enabled=bool(autocast) and dtype is torch.float32):
            loss = task.loss(call(model, inputs), target)
        (loss / accumulate).backward()
        losses.append(loss.item())
        if number % accumulate == 0:
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            model.zero_grad()
            scheduler and scheduler.step()
        between(number, model, optimizer)
    return torch.tensor(losses, dtype=torch.float64), moved(model.state_dict(), torch.float64)


def train_remotely(client, task, optimize, batches, between=nothing, **options):
    model, losses = copy.deepcopy(task.model), []
    optimizer, scheduler = optimize(model)
    trainer = Trainer(client, model, optimizer, task.loss, **options)
    for number, (inputs, target) in enumerate(trainer.prefetch(batches), 1):
        losses.append(trainer.step(inputs, target))
        if scheduler and number % options.get("accumulate", 1) == 0:
            scheduler.step()
        between(number, model, optimizer)
    trainer.sync_to(model)
    return trainer, torch.tensor(losses, dtype=torch.float64), moved(model.state_dict(), torch.float64)


def assert_as_close(what, ours, theirs, exact, unit=2**-23):
    """Our error may be four times PyTorch's own, and a few units in the last place."""
    error, allowed = (ours - exact).double().norm(), 4 * (theirs - exact).double().norm()
    allowed += 8 * unit * exact.double().norm()
    assert error <= allowed, f"{what} is off by {error:.3g}, where rounding explains {allowed:.3g}"


def assert_follows(client, task, optimize, batches, between=nothing, peer="cpu", **options):
    trainer, losses, weights = train_remotely(client, task, optimize, batches, between, **options)
    exact_losses, exact = train_locally(task, optimize, batches, torch.float64, between, peer, **options)
    their_losses, theirs = train_locally(task, optimize, batches, torch.float32, between, peer, **options)
    assert_as_close("the loss", losses, their_losses, exact_losses, 2**-12 if options.get("autocast") else 2**-23)
    if not options.get("autocast"):  # later losses of a deep network drift apart in PyTorch itself
        torch.testing.assert_close(losses[0], exact_losses[0], rtol=1e-5, atol=0)
    gaps = [float((each - exact_losses).abs().max()) for each in (losses, their_losses)]
    print("largest error of the loss: ours {:.2g}, PyTorch's {:.2g}".format(*gaps))
    for name in exact:
        assert_as_close(name, weights[name], theirs[name], exact[name])
    return trainer
