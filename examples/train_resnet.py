"""Trains a small ResNet on scikit-learn's digits, through the service at the URL given or a private one."""

import sys

import torch
from rich.progress import Progress
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hipserve
import hipserve.torch

EPOCHS, HELD_OUT = 8, 360


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(convolution(width, width), nn.ReLU(), convolution(width, width))

    def forward(self, x):
        return (x + self.body(x)).relu()


torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
labels = torch.tensor(digits.target)[order]
loader = DataLoader(TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), batch_size=64, shuffle=True)

model = nn.Sequential(
    *(convolution(1, 16), nn.ReLU(), Residual(16)),
    *(convolution(16, 32, stride=2), nn.ReLU(), Residual(32)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=EPOCHS * len(loader))

with hipserve.Client(sys.argv[1]) if sys.argv[1:] else hipserve.local() as client, Progress() as progress:
    trainer = hipserve.torch.Trainer(client, model, optimizer, nn.functional.cross_entropy)
    bar = progress.add_task("training", total=EPOCHS * len(loader))
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for inputs, target in trainer.prefetch(loader):
            losses.append(trainer.step(inputs, target))
            scheduler.step()
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
        accuracy = (trainer.eval(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}, held-out accuracy {accuracy:.1%}")
