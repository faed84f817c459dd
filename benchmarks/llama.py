"""A Llama of 156 million parameters, in plain PyTorch so that a CUDA graph can capture it for the peers."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, LAYERS, WIDTH, HIDDEN = 32000, 1024, 8, 1024, 2816
HEADS, KEY_HEADS, HEAD_SIZE = 16, 4, 64


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.gate_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.q, self.k, self.v = (nn.Linear(WIDTH, n * HEAD_SIZE, bias=False) for n in (HEADS, KEY_HEADS, KEY_HEADS))
        self.o = nn.Linear(HEADS * HEAD_SIZE, WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        normed = self.attention_norm(x)
        q, k, v = (each(normed).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(heads.transpose(1, 2).flatten(2))
        normed = self.gate_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Gives one row of logits for each token."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, VOCABULARY, bias=False)
        angles = torch.arange(LENGTH)[:, None] * 10000 ** (torch.arange(0, HEAD_SIZE, 2) / -HEAD_SIZE).repeat(2)
        self.cos, self.sin = nn.Buffer(angles.cos(), persistent=False), nn.Buffer(angles.sin(), persistent=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.head(self.norm(x)).flatten(0, 1)
