"""The plans that a GPU runs: tiny ones on the interpreter, and real models on a GPU."""

import pytest
import torch
from sklearn.datasets import load_digits

import hipserve
from tests.harness import device_names
from tests.torch import models
from tests.torch.models import FAMILIES, Task
from tests.torch.oracle import adamw, assert_follows, sgd, train_locally, train_remotely


@pytest.fixture(scope="module")
def interpreter(cache_dir):
    if "interpreter" not in device_names():
        pytest.skip("HIPSERVE_TEST_DEVICES leaves out the interpreter")
    with hipserve.local("interpreter", cache_dir=cache_dir) as client:
        yield client


@pytest.mark.parametrize(
    "family, optimize, options",
    [
        ("mlp", adamw, {"accumulate": 2, "clip_norm": 0.1}),
        ("resnet", sgd, {}),
        ("vit", sgd, {"autocast": torch.bfloat16}),
        ("gpt2", adamw, {}),
        ("unet", sgd, {"autocast": torch.bfloat16}),
    ],
    ids=[*FAMILIES, "unet"],
)
def test_generated_kernels_follow_pytorch(interpreter, family, optimize, options):
    task = getattr(models, family)()
    assert_follows(interpreter, task, optimize, [task.batch(4) for _ in range(2)], **options)


@pytest.fixture
def exact_peer(monkeypatch):
    """PyTorch on the same GPU, with no TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return "cuda"


def from_torchvision(name, side, **options):
    import torchvision

    model = torchvision.models.get_model(name, num_classes=10, **options)
    for layer in getattr(model, "heads", ()):
        layer.reset_parameters()  # it starts as zeros
    return Task(model, models.images(side))


REAL = {
    "resnet18": (lambda: from_torchvision("resnet18", 32), 32),
    "vit_b_16": (lambda: from_torchvision("vit_b_16", 224), 2),
    "gpt2": (lambda: models.gpt2(length=64, n_layer=12), 4),
}


@pytest.mark.gpu
@pytest.mark.parametrize("optimize", [sgd, adamw])
@pytest.mark.parametrize("name", REAL)
def test_twenty_steps_of_a_real_model_follow_pytorch(client, exact_peer, name, optimize):
    make, size = REAL[name]
    task = make()
    batches = [task.batch(size) for _ in range(20)]
    assert_follows(client, task, lambda model: optimize(model, 0.01), batches, peer=exact_peer)


@pytest.mark.gpu
def test_digits_train_to_the_accuracy_that_pytorch_reaches(client, exact_peer):
    digits, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None].repeat(1, 3, 1, 1) / 16
    labels, task = torch.tensor(digits.target)[order], models.resnet()
    batches = [(images[rows], labels[rows]) for _ in range(15) for rows in torch.randperm(1280).split(64)]

    def optimize(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=len(batches))

    def accuracy(weights):
        task.model.load_state_dict(weights)
        return (task.model.eval()(images[1280:]).argmax(1) == labels[1280:]).float().mean().item()

    *_, ours = train_remotely(client, task, optimize, batches, autocast=torch.bfloat16)
    _, theirs = train_locally(task, optimize, batches, torch.float32, device=exact_peer, autocast=torch.bfloat16)
    ours, theirs = accuracy(ours), accuracy(theirs)
    print(f"held-out accuracy: ours {ours:.1%}, PyTorch's {theirs:.1%}")
    assert ours >= theirs - 0.015 and ours > 0.96
