"""A failure of ettap's own, or of the set-up, is no fault of the program's."""

import inspect
from unittest import mock

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass, PassResult
from executorch.exir.tensor import TensorSpec
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

import ettap
from benchmarks.faults import backend_details
from ettap.errors import SetUpError
from ettap.passes.graph.nodes import op_name
from tests.support import wrong_cases
from tests.support.nets import Function, mlp
from tests.support.reports import named

pytestmark = pytest.mark.slow
QUESTIONS = pytest.mark.parametrize("ask", [ettap.diagnose, ettap.ablate])

_LIBRARY = torch.library.Library("dsp", "DEF")
_LIBRARY.define("twice(Tensor x) -> Tensor")
_LIBRARY.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
_LIBRARY.impl("twice", lambda x: 2 * x, "CompositeExplicitAutograd")


def capture(model, inputs, partitioner=None, config=None):
    with ettap.capture() as captured:
        exported = torch.export.export(model, inputs)
        partitioners = [partitioner or XnnpackPartitioner()]
        to_edge_transform_and_lower(exported, partitioner=partitioners).to_executorch(config)
    return captured


def compiler_that_fails_on(is_refused):
    details = backend_details("xnnpack")
    preprocess = details.preprocess

    def spoiled(program, specs):
        if any(is_refused(op_name(node)) for node in program.graph.nodes):
            raise FileNotFoundError("nvcc")
        return preprocess(program, specs)

    return mock.patch.object(details, "preprocess", spoiled)


@QUESTIONS
def test_a_missing_toolchain_blames_no_layer(ask):
    with compiler_that_fails_on(lambda op: True), pytest.raises(SetUpError, match=r"(?s)sum.*nvcc"):
        ask(*mlp())


def test_a_fault_in_the_controls_own_operator_is_still_found():
    with compiler_that_fails_on(lambda op: op == "add"):
        report = ettap.diagnose(*mlp(bad=Function(lambda self, x: x + x)))

    assert named(report) == [("bad", "backend")]


def test_a_missing_kernel_library_blames_no_layer():
    captured = capture(*mlp(own=Function(lambda self, x: torch.ops.dsp.twice(x))))
    steps = []

    with pytest.raises(SetUpError, match=r"kernel library for dsp.*dsp::twice"):
        ettap.diagnose(captured, progress=steps.append)

    assert not any("trial" in step for step in steps)


def test_a_pass_that_lacks_a_package_blames_no_layer():
    class NeedsAPackage(ExportPass):
        def call(self, module):
            __import__("no_such_package")

    with pytest.raises(SetUpError, match="no_such_package"):
        ettap.diagnose(*mlp(), transform_passes=[NeedsAPackage()])


@QUESTIONS
def test_a_replay_that_fails_where_the_command_did_not(ask):
    captured = capture(*mlp())

    with compiler_that_fails_on(lambda op: op == "tanh"):
        found = ask(captured)

    assert (found.verdict, found.culprits, found.failure) == ("inconclusive", [], None)
    assert "ettap's own replay of that fails at lowering (FileNotFoundError: nvcc)" in str(found)


def test_a_commands_program_that_does_not_run_is_faulty():
    report = ettap.diagnose(capture(*wrong_cases.fails_to_execute()))

    (culprit,) = report.culprits
    assert (report.verdict, culprit.module, culprit.ops) == ("faulty", "bad", ("linear",))
    assert "a delegate of its own" in culprit.witness
    assert "does not execute" in culprit.effect


def test_a_partitioner_that_asks_who_calls_it():
    class AsksForItsCaller(XnnpackPartitioner):
        def partition(self, program):
            assert "to_edge_transform_and_lower" in (frame.function for frame in inspect.stack(0))
            return super().partition(program)

    assert ettap.diagnose(capture(*mlp(), AsksForItsCaller())).verdict == "healthy"


@QUESTIONS
def test_a_program_whose_input_was_retyped_as_it_was_emitted(ask):
    def retype(module):
        *_, node = module.graph.find_nodes(op="placeholder")
        node.meta["val"] = node.meta["val"].to(torch.uint8)
        node.meta["spec"] = TensorSpec.from_tensor(node.meta["val"])
        return PassResult(module, True)

    found = ask(capture(*mlp(), config=ExecutorchBackendConfig(passes=[retype])))

    assert found.verdict == "inconclusive"
    assert "input 0 is torch.uint8 there" in str(found)


def test_inputs_that_pytorch_refuses_too_blame_no_kernel():
    with ettap.capture() as captured:
        model = nn.Sequential(nn.Embedding(4, 4))
        to_edge(torch.export.export(model, (torch.tensor([1, 2]),))).to_executorch()

    with pytest.raises(ettap.EttapError, match="PyTorch cannot run"):
        ettap.diagnose(captured, (torch.tensor([1, 9]),))


@pytest.mark.parametrize(("most", "causes"), [(None, ["unbounded_size"]), (8, [])])
def test_a_dynamic_size_needs_a_maximum(most, causes):
    calls = [(torch.randn(rows, 4),) for rows in (3, 6)]
    shapes = ({0: torch.export.Dim("rows", max=most)},)

    report = ettap.diagnose(nn.Sequential(nn.Linear(4, 4)).eval(), calls, dynamic_shapes=shapes)

    assert ([cause.kind for cause in report.causes], report.culprits) == (causes, [])
    assert report.verdict == ("faulty" if causes else "healthy")
    assert ("max=6" in str(report)) == bool(causes)


def test_quantization_that_does_not_lower_is_of_the_layer_that_reads_it():
    model = nn.Sequential(nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 32)).eval()
    quantize_(model[1], Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    quantize_(model[2], IntxWeightOnlyConfig(torch.int4, PerGroup(32)))

    report = ettap.diagnose(model, (torch.randn(2, 32),))

    assert [(c.module, c.ops) for c in report.culprits] == [("2", ("linear",))]


@pytest.mark.backends
def test_a_right_program_for_cortex_m_is_not_blamed_for_the_kernels_that_the_runtime_lacks():
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, inputs = nn.Sequential(nn.Linear(8, 4), nn.ReLU()).eval(), (torch.randn(2, 8),)
    with ettap.capture() as captured:
        graph = torch.export.export(model, inputs).module(check_guards=False)
        prepared = prepare_pt2e(graph, CortexMQuantizer())
        prepared(*inputs)
        to_edge_transform_and_lower(
            torch.export.export(convert_pt2e(prepared), inputs),
            compile_config=cortex_m_edge_compile_config(),
            transform_passes=CortexMPassManager(),
        ).to_executorch()

    report = ettap.diagnose(captured)

    assert (report.verdict, report.simulated) == ("healthy", True)
