"""A tiny language model in each of the forms that exporters give one."""

import torch
from torch import nn

WORDS, WIDTH = 40, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.ffn_norm = CachingAttention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, *rest):
        mixed, *new = self.attention(x, *rest)
        x = x + mixed
        return x + self.mlp(self.ffn_norm(x)), *new


class CachingAttention(nn.Module):
    """As Qualcomm's: the past is an input, and only the new keys and values come out."""

    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, turn, mask, keys, values):
        key, value = (self.wk(x) * turn).mT, self.wv(x)
        keys, values = torch.cat([keys, key], -1), torch.cat([values, value], 1)
        weights = ((self.wq(x) * turn) @ keys / 4 + mask).softmax(-1)
        return self.wo(weights @ values), key, value


class Model(nn.Module):
    """Its head is so steep that it is sure of its tokens, as a trained model is."""

    def __init__(self, blocks=2, steepness=12):
        super().__init__()
        self.embed, self.output = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.layers = nn.ModuleList(Block() for _ in range(blocks))
        self.register_buffer("turns", torch.rand(64, WIDTH).mul(6).cos())
        self.output.weight.data *= steepness
        self.eval().requires_grad_(False)

    def forward(self, tokens, atten_mask, input_pos, *caches):
        x, turn, count = self.embed(tokens), self.turns[input_pos], len(self.layers)
        keys, values = [], []
        for index, layer in enumerate(self.layers):
            x, key, value = layer(x, turn, atten_mask, caches[index], caches[count + index])
            keys, values = [*keys, key], [*values, value]
        return self.output(x), *keys, *values

    def example(self, width, context):
        past, count = context - width, len(self.layers)
        mask = torch.full((1, width, context), -255.0).triu(past + 1)
        keys = [torch.randn(1, WIDTH, past) for _ in range(count)]
        values = [torch.randn(1, past, WIDTH) for _ in range(count)]
        return torch.randint(WORDS, (1, width)), mask, torch.arange(width)[None], *keys, *values

    def logits(self, tokens):
        """Of a whole text, without a cache."""
        _, *rest = self.example(len(tokens), len(tokens))
        return self(torch.tensor([tokens]), *rest)[0][0]
