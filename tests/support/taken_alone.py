"""Taps a model with no more of ettap than docs/upstreaming.md names, and prints what it sees."""

import importlib
import json
import pkgutil
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import ettap
from ettap.errors import EttapError
from ettap.etrecord.instructions import InstructionDescriber
from ettap.etrecord.stock import stock_etrecord
from ettap.partitioner_wrappers.restricting import ExcludingPartitioner
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.selectors import modules
from ettap.passes.snapshot import find_snapshot


class OwnRules:
    def rules_for(self, backend_id):
        return FusionRules(pairs=(Fusion({"convolution"}, {"relu"}),))


class Tapping(OwnRules, TappingPartitioner):
    pass


class Excluding(OwnRules, ExcludingPartitioner):
    pass


class Net(nn.Module):
    """The layers have one shape, so only their values can tell the rows apart."""

    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = (nn.Conv2d(4, 4, 1) for _ in range(3))
        self.head = nn.Sigmoid()

    def layers(self, x):
        stem = self.stem(x).relu()
        left, right = self.left(stem), self.right(stem)
        product = left * right
        head = self.head(product)
        return {"stem": stem, "left": left, "right": right, "product": product, "head": head}

    def forward(self, x):
        return self.layers(x)["head"]


def lower(partitioner):
    exported = torch.export.export(model, inputs)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()


def run(program):
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=2**20)
    (output,) = loaded.load_method("forward").execute(inputs)
    loaded.write_etdump_result_to_file("m.etdp", "m.bin")
    return output.clone()


def layer_of(tensor):
    layers = model.layers(*inputs).items()
    return [name for name, value in layers if torch.allclose(value, tensor, atol=1e-5)]


def instructions_of(program):
    snapshot = find_snapshot(program.exported_program().graph)
    return snapshot, list(InstructionDescriber(program, "forward", snapshot).instructions())


# An editable install has a finder that would supply the missing folders from the checkout.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
for module in pkgutil.walk_packages(ettap.__path__, "ettap."):
    importlib.import_module(module.name)
torch.manual_seed(0)
model, inputs = Net().eval(), (torch.randn(1, 4, 5, 6),)

plain = run(lower(XnnpackPartitioner()))
program = lower(Tapping(XnnpackPartitioner()))
tapped = run(program)
snapshot, instructions = instructions_of(program)
record = stock_etrecord(
    program.delegate_map["forward"], snapshot.program(), instructions, inputs, {}
)
record.save("m.etrecord")
inspector = Inspector(etdump_path="m.etdp", etrecord="m.etrecord", debug_buffer_path="m.bin")
rows = inspector.calculate_numeric_gap("SNR")

_, restricted = instructions_of(lower(Tapping(Excluding(XnnpackPartitioner(), modules("head")))))
try:
    refusal = lower(TappingPartitioner(XnnpackPartitioner())) and ""
except EttapError as error:
    refusal = str(error)

seen = {
    "borrowed": [
        name
        for name, module in sys.modules.copy().items()
        if name.split(".")[0] == "ettap" and not Path(module.__file__).is_relative_to(Path.cwd())
    ],
    "same_bits": torch.equal(plain, tapped),
    "instructions": [item.name for item in instructions],
    "eager": list(map(layer_of, rows.aot_intermediate_output)),
    "runtime": list(map(layer_of, rows.runtime_intermediate_output)),
    "gaps": [gap for (gap,) in rows.gap],
    "restricted": [item.name for item in restricted],
    "refusal": refusal,
}
print(json.dumps(seen))
