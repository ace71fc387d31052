"""Many operators side by side, delegated and portable, so that one lowering tries them all."""

import torch
from torch import nn
from torch.nn import functional as f

UNARY = [
    *(torch.sigmoid, torch.tanh, torch.sin, torch.cos, torch.erf, torch.floor, torch.round),
    *(f.gelu, f.silu, f.elu, f.hardswish, f.hardsigmoid, f.softplus, f.mish, f.normalize),
    lambda x: f.gelu(x, approximate="tanh"),
    lambda x: (x / 8).exp(),
    lambda x: (x / 8).expm1(),
    lambda x: (x.abs() + 1).log(),
    lambda x: (x.abs() + 0.01).rsqrt(),
    lambda x: x.abs().sqrt() ** 3,
    lambda x: x / (x * x + 0.1),
    lambda x: (x * 2).softmax(-1),
    lambda x: x.log_softmax(1),
    lambda x: x.mean((2, 3), keepdim=True),
    lambda x: x.sum(-1),
    lambda x: x.var(-1),
    lambda x: x.cumsum(-1),
    lambda x: x.topk(3),
    lambda x: x.round().argmax(1),
    lambda x: f.max_pool2d(x.round(), 2, return_indices=True),
    lambda x: f.avg_pool2d(x, 4),
    lambda x: f.interpolate(x, size=(29, 37), mode="bilinear"),
    lambda x: f.interpolate(x, size=(7, 41), mode="bilinear", align_corners=True),
    lambda x: f.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: torch.where(x > 0.5, x, x * 0.1),
    lambda x: (x * 10).to(torch.int32),
]


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.ConvTranspose2d(4, 2, 3, stride=2),
                nn.Conv2d(4, 4, 5, groups=4, dilation=2),
                nn.GroupNorm(2, 4),
                nn.LayerNorm([12, 16]),
                nn.InstanceNorm2d(4),
                nn.BatchNorm2d(4),
                nn.RMSNorm(16),
                nn.PReLU(4),
            ]
        )

    def forward(self, x):
        return [layer(x) for layer in (*self.layers, *UNARY)]
