"""Every form in which models are exported."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import nn
from torch._higher_order_ops.map import map as map_rows

import ettap
from benchmarks.faults import Fault, planted
from ettap.passes.graph.nodes import all_graphs, op_name
from tests.support.nets import Function, mlp, net
from tests.support.reports import assert_healthy, named
from tests.test_cli import command

pytestmark = pytest.mark.slow


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.encoder, self.decoder = (nn.Linear(4, 4) for _ in range(3))
        self.eval()

    def encode(self, x):
        return self.encoder(self.shared(x).tanh())

    def decode(self, x, memory):
        return self.decoder(self.shared(x) * memory)


@pytest.mark.core
def test_several_methods_share_one_program_and_one_report():
    x = torch.randn(3, 4)
    inputs = {"encode": [(x,), (x[:2],)], "decode": (x, x + 1)}
    shapes = {"encode": ({0: torch.export.Dim("batch", max=8)},)}

    with planted(Fault("decoder")):
        report = ettap.diagnose(TwoMethods(), inputs, dynamic_shapes=shapes)

    assert [(c.method, c.module) for c in report.culprits] == [("decode", "decoder")]
    assert {row.method for row in report.rows} == {"encode", "decode"}
    assert (report.builds, report.fidelity) == (3, "bitwise")
    assert str(report).startswith("FAULTY: decoder in decode() is")


def test_keyword_and_nested_inputs_and_outputs_at_other_sizes():
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, pair, *, extra):
            return {"sum": self.left(pair[0]) + extra["bias"], "rest": [self.right(pair[1]), 3]}

    batch = {0: torch.export.Dim("batch", max=9)}
    calls = [([torch.randn(n, 4), torch.randn(n, 4)],) for n in (2, 9, 1)]
    options = {
        "kwargs": {"extra": {"bias": torch.ones(4)}},
        "dynamic_shapes": {"pair": [batch, batch], "extra": {"bias": None}},
        "check_fidelity": False,
    }

    with planted(Fault("right")):
        report = ettap.diagnose(Nested().eval(), calls, **options)

    assert named(report) == [("right", "backend")]


def test_channels_last():
    model, (x,) = net()

    with planted(Fault("left")):
        report = ettap.diagnose(model, (x.to(memory_format=torch.channels_last),))

    assert (named(report), report.fidelity) == ([("left", "backend")], "bitwise")


def with_a_ptd():
    config = ExecutorchBackendConfig(external_constants=True)
    return *mlp(norm=nn.LayerNorm(16)), {"backend_config": config}


def test_weights_in_a_ptd_here_and_through_files(tmp_path):
    model, inputs, options = with_a_ptd()
    pte, record, run = (tmp_path / name for name in ("m.pte", "record", "run"))

    assert_healthy(ettap.diagnose(model, inputs, check_fidelity=False, **options))
    command("lower", "tests.diagnosis.test_exports:with_a_ptd", "--pte", pte, "--etrecord", record)
    command("run", pte, "--etrecord", record, "--outputs", run)

    assert_healthy(ettap.analyze(record, outputs=run))
    pte.with_suffix(".ptd").rename(tmp_path / "weights")
    assert len(ettap.run(pte, inputs, data=tmp_path / "weights")) == 1
    with pytest.raises(ettap.EttapError, match="while loading"):
        ettap.run(pte, inputs)


def test_one_channel_keeps_the_layout_that_it_was_given():
    from ettap.model.exported import exported_model

    x = torch.randn(1, 1, 4, 5).to(memory_format=torch.channels_last)

    subject = exported_model(nn.Conv2d(1, 2, 1).eval(), (x,))

    assert (
        subject.calls[0][0].stride() == subject.exported.example_inputs[0][0].stride() == x.stride()
    )


class InBranches(Partitioner):
    """XNNPACK's own partitioner does not enter control flow."""

    def partition(self, exported_program):
        specs = {}
        for index, graph in enumerate(all_graphs(exported_program.graph_module)[1:]):
            specs[f"branch{index}"] = XnnpackPartitioner().delegation_spec
            for node in graph.nodes:
                if op_name(node) in ("sigmoid", "mul", "add"):
                    node.meta["delegation_tag"] = f"branch{index}"
        return PartitionResult(exported_program, specs)


def with_cond(self, x):
    return torch.cond(x.abs().sum() > 0, lambda h: self.gate(h * h) + h, torch.erf, (x,))


def with_map(self, x):
    return map_rows(lambda row: self.gate(row * row) + row, x)


@pytest.mark.parametrize("flow", [with_cond, with_map])
def test_a_delegate_inside_control_flow(flow):
    model, inputs = mlp(flow=Function(flow, gate=nn.Sigmoid()))
    model = torch.export.export(model, inputs, strict=True)  # Or a branch's nodes have no module.
    assert_healthy(ettap.diagnose(model, inputs, partitioner=InBranches(), check_fidelity=False))

    with planted(Fault("flow.gate", "operator")):
        report = ettap.diagnose(model, inputs, partitioner=InBranches(), check_fidelity=False)

    assert (named(report), report.culprits[0].ops) == ([("flow.gate", "backend")], ("sigmoid",))
    assert report.builds == 2
