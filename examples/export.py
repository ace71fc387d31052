"""An ordinary export script, which knows nothing of ettap. The .pte that it writes is wrong."""

from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.softmax = nn.Softmax(dim=-1)
        self.head = nn.Conv2d(8, 4, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        x = self.softmax(x)  # After a convolution, XNNPACK takes it over the wrong axis.
        return self.head(x)


torch.manual_seed(0)
exported = torch.export.export(Net().eval(), (torch.randn(1, 3, 16, 16),))
edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
Path("model.pte").write_bytes(edge.to_executorch().buffer)
