"""Programs that are edited after lowering, or lowered without a partitioner."""

import pytest
import torch
from executorch.backends.xnnpack.partition.config import ReLUConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.dialects._ops import ops
from executorch.exir.passes import quantize_io_pass as io
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ettap
from ettap.targets.runtime import load_kernels
from tests.support import wrong_cases
from tests.support.nets import Function, mlp
from tests.support.reports import named

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "edit",
    [
        lambda edge: io.quantize_output(edge.exported_program(), 0) and edge,
        lambda edge: io.quantize_input(edge.exported_program(), 0) and edge,
        lambda edge: edge.transform([io.QuantizeInputs(edge, [0]), io.QuantizeOutputs(edge, [0])]),
    ],
    ids=["output", "input", "as passes"],
)
def test_quantized_inputs_and_outputs_are_no_fault(edit):
    load_kernels()
    inputs, config = (torch.randn(2, 8),), xnnpack_quantizer.get_symmetric_quantization_config()
    with ettap.capture() as captured:
        graph = torch.export.export(nn.Sequential(nn.Linear(8, 8)), inputs).module()
        prepared = prepare_pt2e(graph, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
        prepared(*inputs)
        exported = torch.export.export(convert_pt2e(prepared), inputs)
        # XNNPACK would take the outer nodes, which these edits need to see.
        partitioner = XnnpackPartitioner(configs=[ReLUConfig])
        edit(to_edge_transform_and_lower(exported, partitioner=[partitioner])).to_executorch()

    report = ettap.diagnose(captured)

    assert (report.verdict, report.fidelity) == ("inconclusive", "bitwise")
    assert {row.status for row in report.rows} == {"ok"}


@pytest.mark.parametrize(
    ("operator", "culprits"), [("erf", []), ("atan", [("bad", "pass")])], ids=["same", "other"]
)
def test_an_edit_that_changes_the_function_is_named(operator, culprits):
    with ettap.capture() as captured:
        exported = torch.export.export(*mlp(bad=Function(lambda self, x: x.erf())))
        edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        graph = edge.exported_program().graph
        (node,) = (node for node in graph.nodes if node.target == ops.edge.aten.erf.default)
        with graph.inserting_after(node):
            new = graph.call_function(getattr(ops.edge.aten, operator).default, node.args)
        node.replace_all_uses_with(new, propagate_meta=True)
        graph.erase_node(node)
        edge.exported_program().graph_module.recompile()
        edge.to_executorch()

    report = ettap.diagnose(captured)

    assert (report.verdict, named(report)) == ("faulty" if culprits else "healthy", culprits)


@pytest.mark.parametrize(
    ("case", "verdict"), [(mlp, "healthy"), (wrong_cases.wrong_axis, "faulty")]
)
def test_a_module_that_is_lowered_whole(case, verdict):
    with ettap.capture() as captured:
        edge = to_edge(torch.export.export(*case()))
        to_backend("XnnpackBackend", edge.exported_program(), []).buffer()

    assert ettap.diagnose(captured).verdict == verdict
