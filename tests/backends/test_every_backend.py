"""The backends without a runtime in the wheel, through scripts that know nothing of ettap."""

import sys
from pathlib import Path

import pytest
import torch
from executorch.exir.dialects._ops import ops
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import backends
from ettap.api import lower
from ettap.backends import backend_named
from ettap.conformance.doctor import examine_backend
from ettap.errors import RunError
from ettap.etrecord.etrecord import load_record
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import emitted
from ettap.lowering.lowering import Lowering
from ettap.recording import opening
from ettap.targets import target
from ettap.targets.session import Session
from tests.support import lossy
from tests.support.backends import available
from tests.support.nets import Function, mlp, residual
from tests.support.reports import assert_healthy, named
from tests.support.spoiling import Rewrite, aten
from tests.test_cli import command

pytestmark = pytest.mark.backends

MODEL = """
import sys, torch
from collections import OrderedDict
from torch import nn
from executorch.exir import to_edge, to_edge_transform_and_lower
torch.manual_seed(0)
model = nn.Sequential(OrderedDict(
    conv=nn.Conv2d(3, 8, 3), act=nn.ReLU(), pool=nn.AvgPool2d(2), mid=nn.Conv2d(8, 8, 3),
    mean=nn.AvgPool2d(3), flat=nn.Flatten(), head=nn.Linear(8, 6),
)).eval()
x = torch.randn(4, 3, 12, 12)
is_spoiled = len(sys.argv) > 1
"""
CORE_AI = """
from executorch.backends.apple import coreai
if is_spoiled:
    from benchmarks.faults import Fault, planted
    (fault := planted(Fault("mid", size=0.05), backend="coreai")).__enter__()
edge = to_edge_transform_and_lower(
    torch.export.export(model, (x,)),
    partitioner=[coreai.CoreAIPartitioner()],
    transform_passes=coreai.get_default_passes(),
    compile_config=coreai.get_default_compile_config(),
)
"""
CORTEX_M = """
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
x = x.contiguous(memory_format=torch.channels_last)
graph = torch.export.export(model, (x,)).module(check_guards=False)
prepared = prepare_pt2e(graph, CortexMQuantizer())
prepared(x)
program = torch.export.export(convert_pt2e(prepared), (x,))
edge = to_edge_transform_and_lower(
    program, transform_passes=CortexMPassManager(), compile_config=cortex_m_edge_compile_config()
)
if is_spoiled:
    nodes = edge.exported_program().graph.nodes
    mid = [node for node in nodes if "quantized_conv2d" in node.name][1]
    mid.update_arg(7, mid.args[7] + 9)  # The zero point of its result.
    edge.exported_program().graph_module.recompile()
"""
ELSEWHERE = """
from executorch.backends.{} import {} as Partitioner
edge = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[Partitioner()])
"""
END = 'open("model.pte", "wb").write(edge.to_executorch().buffer)\n'


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def record(flow, *arguments):
        Path("export.py").write_text(MODEL + flow + END)
        script = [sys.executable, "export.py", *arguments]
        result = command("record", "--force", "-o", "m.ettap", "--", *script)
        assert result.exit_code == 0, result.output
        return "m.ettap"

    return record


@pytest.mark.parametrize(
    ("name", "flow", "kind", "said"),
    [
        ("coreai", CORE_AI, "backend", "CPU runtime of Apple's coreai-core"),
        ("cortex-m", CORTEX_M, "pass", "kernels on the chip were not run"),
    ],
    ids=["coreai", "cortex-m"],
)
def test_a_right_export_is_healthy_and_a_planted_fault_is_named(
    name, flow, kind, said, recorded, monkeypatch
):
    available(name)

    healthy = ettap.diagnose(recorded(flow))
    recording = recorded(flow, "spoiled")
    monkeypatch.setattr(opening, "is_of_this_account", lambda stored: False)  # Its data will do.
    faulty = ettap.diagnose(recording)

    assert_healthy(healthy)
    assert healthy.simulated and said in str(healthy) and healthy.fidelity == "bitwise"
    assert {"conv", "mid", "head"} <= {row.module for row in healthy.rows}
    assert healthy.program.delegated == healthy.program.layers
    assert named(faulty) == [("mid", kind)], faulty


@pytest.mark.parametrize(
    ("module", "partitioner", "title"),
    [
        ("mlx", "MLXPartitioner", "MLX"),
        ("cpu.partitioner", "CPUPartitioner", "cpu"),
        ("native.partitioner", "NativePartitioner", "Native"),
        ("webgpu.partitioner", "WebGPUPartitioner", "WebGPU"),
    ],
)
def test_without_a_runtime_a_right_export_is_written_for_one(module, partitioner, title, recorded):
    recording = recorded(ELSEWHERE.format(module, partitioner))

    report = ettap.diagnose(recording)
    result = command("lower", recording, "--pte", "tapped.pte", "--etrecord", "m.etrecord")

    assert (report.verdict, report.rows, result.exit_code) == ("inconclusive", [], 0), report
    (doubt,) = report.doubts
    assert doubt.startswith(f"{title} was not run") and "Vulkan" not in str(report)
    own, tapped = (delegate_calls(name) for name in ("model.pte", "tapped.pte"))
    assert len(own) == len(tapped) > 0 and sum(map(len, tapped)) > sum(map(len, own))


def delegate_calls(pte):
    calls = (step.instr_args for step in plan_of(emitted(pte), "forward").chains[0].instructions)
    return [call.args for call in calls if hasattr(call, "delegate_index")]


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_without_a_runtime_a_fault_before_the_backend_is_named(name):
    spoil = Rewrite(aten.tanh.default, lambda call, x: call(aten.sigmoid.default, x))

    report = ettap.diagnose(*mlp(), backend=name, transform_passes=[spoil])

    assert named(report) == [("act", "pass")]


def test_without_a_runtime_a_loss_to_quantization_is_named():
    model, inputs, options = lossy.outlying_weights()
    options |= {"backend": "webgpu", "metric": ettap.metrics.sqnr, "samples": inputs[0]}

    bad, good = (ettap.diagnose(model, inputs, min_score=x, **options) for x in (28, 0))

    assert (named(bad), bad.loss.is_faithful) == ([("1", "quantization")], None)
    assert good.verdict == "inconclusive"


def test_without_a_runtime_the_layer_that_does_not_lower_is_named(monkeypatch):
    from executorch.backends.cpu.preprocess import CpuBackend

    def refusing(program, specs, preprocess=CpuBackend.preprocess):
        assert not any("tanh" in node.name for node in program.graph.nodes), "No tanh."
        return preprocess(program, specs)

    monkeypatch.setattr(CpuBackend, "preprocess", staticmethod(refusing))

    assert named(ettap.diagnose(*mlp(), backend="cpu")) == [("act", "backend")]


def test_webgpu_is_not_run_on_vulkans_runtime_nor_held_to_its_arithmetic(monkeypatch, tmp_path):
    required = []
    monkeypatch.setattr(target, "require_runtime", lambda backend: required.append(backend.name))
    partitioner = backends.backend_named("webgpu").partitioner(False)
    model, inputs = mlp()
    program = Lowering(backends.backend_of(partitioner), [ettap.TappingPartitioner(partitioner)])
    program = program.program({"forward": torch.export.export(model, inputs)})
    ettap.save_etrecord(program, tmp_path / "r", inputs)

    on = target.Target(namesakes=(("VulkanBackend", "WebGPUBackend"),))
    on.lack_for(plan_of(program.executorch_program, "forward"))

    delegate = load_record(tmp_path / "r").manifest.instructions[0]
    assert (required, delegate.name, delegate.arithmetic.is_known) == (
        ["webgpu"],
        "WebGPUBackend",
        False,
    )


@pytest.mark.parametrize("name", ["cuda", "metal"])
def test_a_backend_that_compiles_as_it_lowers_is_refused_without_its_toolchain(name):
    if torch.cuda.is_available() or torch.mps.is_available():
        pytest.skip("This machine may have it.")

    with pytest.raises(ettap.EttapError, match="Even a single sum does not lower"):
        ettap.diagnose(*mlp(), backend=name)


def test_check_backend_passes_on_core_ai():
    results = ettap.testing.check_backend(available("coreai"))

    assert [(each.name, each.detail) for each in results if each.status != "passed"] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_core_ai_by_name_with_a_fix(dtype):
    model, (x,) = residual()
    case, size = (model.to(dtype), (x.to(dtype),)), 0.001 if dtype == torch.float32 else 0.05

    healthy = ettap.diagnose(*case, backend=available("coreai").name)
    with planted(Fault("first.0", size=size), backend="coreai"):
        fix = ettap.fix(*case, backend="Core AI")

    assert_healthy(healthy)
    assert (named(fix.before), fix.verified) == ([("first.0", "backend")], True), fix


@pytest.mark.parametrize(("start", "verdict"), [(0.0, "healthy"), (1.0, "faulty")])
def test_a_state_on_core_ai(start, verdict):
    def forward(self, x):
        return self.total.add_(self.fc(x)) * 2

    model = Function(forward, fc=nn.Linear(4, 4))
    model.register_buffer("total", torch.full((2, 4), start))

    report = ettap.diagnose(model, (torch.randn(2, 4),), backend=available("coreai").name)

    assert report.verdict == verdict, report


def test_cortex_m_by_name_with_a_fix_of_its_quantization():
    chosen = {"backend": available("cortex-m").name, "chip": "Cortex-M4", "quantize": "int8"}
    chosen |= {"metric": ettap.metrics.sqnr, "min_score": 28}
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), (torch.randn(64, 8),)

    fix = ettap.fix(model, inputs, calibration=inputs[0] / 4, **chosen)
    # Its passes fail on a float linear layer between two quantized ones.
    refused = ettap.fix(*lossy.outlying_weights()[:2], **chosen)

    assert (fix.verified, fix.before.loss.is_faithful, bool(fix.ranges)) == (True, True, True), fix
    assert (named(refused.before), refused.verified) == ([("1", "quantization")], False)
    assert "does not lower" in refused.stopped
    with pytest.raises(ettap.EttapError, match="take only integers"):
        ettap.diagnose(model, inputs, backend="cortex-m")


def test_a_hardswish_on_cortex_m_may_round_its_bounds():
    model, x = nn.Sequential(nn.Linear(16, 640), nn.Hardswish()).eval(), torch.randn(16, 16)

    for scale in (1, 3, 10):
        options = {"backend": available("cortex-m").name, "quantize": "int8"}
        assert_healthy(ettap.diagnose(model, (x * scale,), **options))


@pytest.mark.parametrize(("steps", "verdict"), [(1, "healthy"), (9, "faulty")])
def test_a_kernel_on_the_chip_is_held_against_its_reference(steps, verdict, tmp_path):
    """The run stands for one on a board: its last kernel's integers are moved."""
    files = {"pte": tmp_path / "m.pte", "etrecord": tmp_path / "r"}
    model, inputs = nn.Sequential(nn.Linear(16, 16)).eval(), (torch.randn(8, 16),)
    lower(model, inputs, backend=available("cortex-m").name, quantize="int8", **files)
    record = load_record(files["etrecord"])
    with Session(files["pte"], "forward", target.Target.of(None, None, True)) as session:
        session.expose(record.manifest)
        (run,) = session.call(record.calls)
    kernel, last = list(run.taps)[-2:]
    grid = record.reference.graph.output_node().args[0][0].args[1:]
    some = torch.arange(8 * 16).view(8, 16) % 16 == 0
    moved = (run.taps[kernel].int() - steps * some).clamp(-128, 127).to(torch.int8)
    run[0] = ops.edge.cortex_m.dequantize_per_tensor.default(moved, *grid)
    run.taps = {**run.taps, kernel: moved, last: run[0]}

    report = ettap.analyze(files["etrecord"], outputs=run)

    assert report.verdict == verdict, report


@pytest.mark.parametrize("name", ["cortex-m", "webgpu"])
def test_doctor_names_the_runtime_that_is_missing(name):
    health = examine_backend(backend := backend_named(name))

    assert (health.lowers, health.runs) == (True, False)
    assert health.next_step.startswith(f"The installed runtime does not have {backend.title}. Pass")


def test_doctor_does_not_take_a_kernels_failure_for_its_absence(monkeypatch):
    def crash(program, inputs):
        raise RunError("The runtime crashed.", "execute", "cortex_m::quantized_add failed")

    monkeypatch.setattr("ettap.conformance.doctor.run", crash)

    health = examine_backend(backend_named("cortex-m"))

    assert (health.lowers, health.runs, health.next_step) == (True, False, "The runtime crashed.")
