"""A model with a KV cache, diagnosed over a prefill and two decode steps."""

import torch
from torch import Tensor, nn

import ettap

WIDTH, CONTEXT = 16, 8


class CachedAttention(nn.Module):
    keys: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("keys", torch.zeros(CONTEXT, WIDTH))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        self.keys[positions] = self.key(x)
        return (self.query(x) @ self.keys.T).softmax(-1) @ self.keys


torch.manual_seed(0)
tokens = torch.export.Dim("tokens", max=CONTEXT - 1)
steps = [torch.arange(5), torch.tensor([5]), torch.tensor([6])]
calls = [(torch.randn(len(positions), WIDTH), positions) for positions in steps]

print(ettap.diagnose(CachedAttention().eval(), calls, dynamic_shapes=({0: tokens}, {0: tokens})))
