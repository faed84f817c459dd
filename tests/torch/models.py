"""Small models of each family, each with a maker of batches and a loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy


class Task(NamedTuple):
    model: nn.Module
    batch: Callable  # of a size
    loss: Callable = cross_entropy


def images(side, classes=10):
    return lambda size: (torch.randn(size, 3, side, side), torch.randint(classes, (size,)))


def mlp(*middle):
    """Smooth: in bfloat16, one ReLU that rounds to the other side would outweigh every other error of so few units."""
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), *middle, nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 5))
    return Task(model, lambda size: (torch.randn(size, 12), torch.randint(5, (size,))))


def normalized_convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = normalized_convolution(inputs, outputs, 3, stride)
        self.second = normalized_convolution(outputs, outputs, 3)
        self.skip = normalized_convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += self.skip(x)
        return y.relu_()


def resnet():
    stem = normalized_convolution(3, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return Task(nn.Sequential(*stem, Residual(8, 8, 1), Residual(8, 16, 2), *head), images(8))


class VisionTransformer(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, width)), nn.Parameter(torch.randn(1, 5, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 32, **options) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.layers(tokens + self.positions)[:, 0])


def vit():
    return Task(VisionTransformer(), images(8))


def padded_text(length, vocabulary):
    def batch(size):
        tokens = torch.randint(vocabulary, (size, length))
        mask = (torch.arange(length) < torch.randint(2, length + 1, (size, 1))).long()
        mask[0, :2], mask[0, 2:] = 0, 1  # padded on the left, where a causal mask alone does not hide it
        labels = tokens.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
        return {"input_ids": tokens, "attention_mask": mask, "labels": labels}, None

    return batch


def own_loss(output, _):
    return output.loss


def gpt2(dropout=0.0, length=8, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    tiny = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 16, "vocab_size": 40}
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    config = GPT2Config(**(sizes or tiny), **rates, bos_token_id=0, eos_token_id=0)
    return Task(GPT2LMHeadModel(config).train(), padded_text(length, config.vocab_size), own_loss)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 40}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return Task(LlamaForCausalLM(config), padded_text(8, config.vocab_size), own_loss)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(12, 5, 1)

    def forward(self, x):
        x = self.down(x)
        enlarged = nn.functional.interpolate(x * self.gate(x), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([self.up(x), enlarged], 1))


def unet():
    return Task(UNet(), lambda size: (torch.randn(size, 3, 6, 6), torch.randint(5, (size, 6, 6))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.norm = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True), nn.RMSNorm(5)

    def forward(self, tokens):
        return self.norm(self.lstm(self.embedding(tokens))[0][:, -1])


def recurrent():
    return Task(Recurrent(), lambda size: (torch.randint(9, (size, 3)), torch.randint(5, (size,))))


FAMILIES = {"mlp": mlp, "resnet": resnet, "vit": vit, "gpt2": gpt2}
