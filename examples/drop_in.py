"""A lowering script with its one line changed, and the run read by the stock Inspector."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import ettap

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Softmax(-1),
    nn.Conv2d(8, 4, 1),
).eval()
inputs = (torch.randn(1, 3, 16, 16),)

partitioner = ettap.TappingPartitioner(XnnpackPartitioner())  # The line that changes.
edge = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=[partitioner])
program = edge.to_executorch()

ettap.save_etrecord(program, "m.etrecord", inputs)
ettap.run(program, inputs, etdump="m.etdp", debug_buffer="m.bin")

inspector = Inspector(etdump_path="m.etdp", etrecord="m.etrecord", debug_buffer_path="m.bin")
table = inspector.calculate_numeric_gap(ettap.comparator("SNR"))
print(table[["node", "module", "gap"]].to_string(index=False))
