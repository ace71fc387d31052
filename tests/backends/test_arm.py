"""Arm's backends: VGF on a real Vulkan driver, and TOSA and Ethos-U on the reference model."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.backends.arm import emulation
from ettap.backends.arm.reference_model import ReferenceModel
from ettap.conformance.doctor import examine_backend
from ettap.errors import NoRuntimeError, NotSimulatedError, RunError
from ettap.lowering.lowering import Lowering
from ettap.targets.host import variables_for
from tests.support.backends import available, lower_twice
from tests.support.lowering import delegates
from tests.support.nets import Function, residual, transformer_block
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends
slow = pytest.mark.models

SETTINGS = [("vgf", None), ("vgf", "int8"), ("tosa", None), ("tosa", "int8"), ("ethos-u", "int8")]
ONCE = {"check_fidelity": False, "repeat": 1}


def arm(name):
    """With Arm's tools but no Vulkan driver a test fails, so CI cannot lose its driver unseen."""
    return available(name).name


def convolutions():
    """With each thing that Arm's passes fold into a convolution."""

    def forward(self, x):
        return self.last(self.middle(self.first(x))) * 0.5

    first = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    layers = {"first": first, "middle": nn.Conv2d(4, 5, 1), "last": nn.Conv2d(5, 2, 1)}
    return Function(forward, **layers).eval(), (torch.randn(1, 3, 6, 8),)


@pytest.fixture(scope="module")
def vgf_program():
    model, inputs = nn.Conv2d(3, 4, 1), (torch.randn(1, 3, 4, 4),)
    return lower_twice(available("vgf"), model, inputs)[0], inputs, model(*inputs)


@pytest.mark.parametrize(("name", "recipe"), SETTINGS)
def test_healthy_until_a_fault_is_planted(name, recipe):
    options, (model, inputs) = {"backend": arm(name), "quantize": recipe}, convolutions()

    healthy = ettap.diagnose(model, inputs, repeat=1, **options)
    with planted(Fault("middle", "weight", 0.1), backend=name):
        faulty = ettap.diagnose(model, inputs, **ONCE, **options)

    assert_healthy(healthy)
    assert (healthy.fidelity, healthy.simulated) == ("bitwise", name != "vgf")
    assert {row.status for row in healthy.rows} == {"ok"}
    assert named(faulty) == [("middle", "backend")]


@slow
@pytest.mark.parametrize(("name", "recipe"), SETTINGS)
@pytest.mark.parametrize("make", [residual, transformer_block])
def test_larger_models_are_healthy(name, recipe, make):
    report = ettap.diagnose(*make(), backend=arm(name), quantize=recipe)

    assert_healthy(report)
    assert report.fidelity == "bitwise"


@pytest.mark.parametrize(
    "name", ["tosa", pytest.param("vgf", marks=slow), pytest.param("ethos-u", marks=slow)]
)
def test_check_backend_passes(name):
    results = ettap.testing.check_backend(arm(name))

    assert [result for result in results if result.status != "passed"] == []


def test_a_vgf_file_has_the_operators_and_outputs_of_its_tosa_graph():
    model, inputs = convolutions()

    for backend in (available("tosa"), available("vgf")):
        programs = lower_twice(backend, model, inputs)
        plain, tapped = (backend.read_payload(*delegates(program)) for program in programs)

        assert Counter(plain.operators()) == {"CONV2D": 3, "CLAMP": 1}
        assert tapped.operators() == plain.operators()
        assert list(map(tapped.writer, tapped.outputs)) == ["CONV2D", "CLAMP", "CONV2D", "CONV2D"]


def test_outputs_that_share_a_resource_in_a_vgf_file_do_not_shift_the_others():
    def forward(self, x):
        flat = (h := x.exp()).view(-1)
        return h, flat, flat.view(4, 8), h.sin()

    backend = available("vgf")
    program = lower_twice(backend, Function(forward), (torch.randn(4, 8),))[0]

    payload = backend.read_payload(*delegates(program))
    assert list(map(payload.writer, payload.outputs)) == ["EXP", "EXP", "EXP", "SIN"]
    assert payload.outputs[0] == payload.outputs[2] != payload.outputs[1]


def test_taps_that_vgf_makes_one_output_both_show_their_value():
    model = Function(lambda self, x: x.exp() * x.exp().sin())

    report = ettap.diagnose(model, (torch.randn(4, 8),), backend=arm("vgf"), **ONCE)

    assert_healthy(report)
    assert {row.status for row in report.rows} == {"ok"}


def test_a_sum_that_reads_the_last_one_unrounded_is_not_blamed():
    """The result is ten times finer than the value between them, whose rounding is left out."""
    a = torch.randn(64, 64)
    model, inputs = Function(lambda self, a, b: a + b - a), (a, (torch.randn(64, 64) - a) / 10)

    assert_healthy(ettap.diagnose(model, inputs, backend=arm("tosa"), quantize="int8", **ONCE))


def test_a_16_bit_table_is_allowed_its_interpolation_and_no_more():
    model = nn.Sequential(nn.Linear(8, 64), nn.Sigmoid(), nn.Linear(64, 8), nn.GELU()).eval()
    inputs, quantizer = (torch.randn(4, 8),), available("tosa").quantizers["int8"]()
    from executorch.backends.arm.quantizer import get_symmetric_a16w8_quantization_config

    quantizer.set_global(get_symmetric_a16w8_quantization_config())
    options = {"backend": "tosa", "quantize": quantizer, **ONCE}

    healthy = ettap.diagnose(model, inputs, **options)
    with planted(Fault("3", "operator", 0.1), backend="tosa"):
        faulty = ettap.diagnose(model, inputs, **options)

    assert_healthy(healthy)
    assert max(row.local.steps for row in healthy.rows) >= 1
    assert named(faulty) == [("3", "backend")]


def test_the_reference_model_is_given_channels_last_memory_as_it_is():
    model, (x,) = convolutions()
    inputs = (x.to(memory_format=torch.channels_last),)

    assert_healthy(ettap.diagnose(model, inputs, backend=arm("tosa"), **ONCE))


def test_a_result_that_tosa_leaves_open_is_an_error():
    model = Function(lambda self, x: x + x)
    inputs = (torch.full((4,), 2**30, dtype=torch.int32),)
    backend = available("tosa")
    in_integers = replace(backend, partitioner=lambda _: backend.partitioner(True))
    program = lower_twice(in_integers, model, inputs)[0]
    simulator = ReferenceModel(delegates(program)[0].processed_bytes)

    assert simulator.run([inputs[0] // 4], watch=False)[0][0] == (inputs[0] // 2).numpy().tobytes()
    with pytest.raises(RunError, match="leaves the result open"):
        simulator.run(inputs, watch=False)


def test_only_vgfs_own_runs_get_its_layers(vgf_program):
    program, inputs, expected = vgf_program

    torch.testing.assert_close(ettap.run(program, inputs)[0], expected)
    assert "Emulation" not in os.environ.get("VK_INSTANCE_LAYERS", "")
    assert variables_for(["VulkanBackend", "XnnpackBackend"]) == {}


def test_a_driver_that_cannot_run_vgf_is_no_fault_of_the_models(monkeypatch):
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "")

    with pytest.raises(NoRuntimeError, match=r"does not start here.*mesa-lavapipe"):
        ettap.diagnose(nn.Conv2d(3, 4, 1), (torch.randn(1, 3, 4, 4),), backend=arm("vgf"))


def test_without_a_vulkan_loader_the_way_out_is_named(vgf_program, monkeypatch):
    monkeypatch.setattr(emulation, "_LOADER", "libvulkan-absent.so")

    with pytest.raises(NoRuntimeError, match=r"no Vulkan loader.*mesa-lavapipe"):
        ettap.run(*vgf_program[:2])


def test_vgfs_repro_runs_without_ettap(tmp_path):
    backend, script = available("vgf"), tmp_path / "repro.py"
    script.write_text(
        f"import os, sys, torch\n{backend.script_set_up}\n{backend.script}\n"
        "from executorch.runtime import Runtime\n"
        "program = lower(torch.export.export(torch.nn.Tanh(), (torch.ones(2),)), False)\n"
        "method = Runtime.get().load_program(program.buffer).load_method('forward')\n"
        "print(b'VgfBackend' in program.buffer, *method.execute([torch.ones(2)]))\n"
    )

    done = subprocess.run([sys.executable, script], capture_output=True, text=True)

    assert "True tensor([0.7616, 0.7616])" in done.stdout, done.stderr


def test_ethos_u_refuses_a_float_model_and_an_unknown_chip():
    with pytest.raises(ettap.EttapError, match=r'only in integers.*quantize="int8"'):
        ettap.diagnose(*convolutions(), backend=arm("ethos-u"))
    with pytest.raises(ettap.EttapError, match=r"Choose from ethos-u55-32, .*ethos-u85-256"):
        ettap.diagnose(*convolutions(), backend="ethos-u", quantize="int8", chip="u99")


def test_the_chip_reaches_vela():
    backend = available("ethos-u").for_chip("Ethos-U55-128")

    specs = {spec.key: spec.value for spec in backend.partitioner(True).delegation_spec[1]}

    assert b"--accelerator-config=ethos-u55-128" in specs["compile_flags"]
    assert "ethos-u55-128" in backend.script


def test_doctor_tries_ethos_u_in_int8():
    health = examine_backend(available("ethos-u"))

    assert (health.lowers, health.runs) == (True, False)
    assert "simulates" in health.next_step


def test_a_users_own_export_to_ethos_u_is_simulated_and_stays_as_it_is():
    backend, (model, inputs) = available("ethos-u"), convolutions()
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    graph = torch.export.export(model, inputs).module(check_guards=False)
    prepared = prepare_pt2e(graph, backend.for_chip("ethos-u55-128").quantizers["int8"]())
    prepared(*inputs)
    exported = torch.export.export(convert_pt2e(prepared), inputs)
    partitioner = EthosUPartitioner(EthosUCompileSpec("ethos-u55-128"))
    with ettap.capture() as captured:
        program = to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()
    specs = [(spec.key, spec.value) for spec in delegates(program)[0].compile_specs]

    for report in (
        ettap.diagnose(captured, repeat=1),
        ettap.diagnose(exported, inputs, partitioner=partitioner, **ONCE),
    ):
        assert_healthy(report)
        assert report.simulated
    for holder in (partitioner.delegation_spec, delegates(program)[0]):
        assert [(spec.key, spec.value) for spec in holder.compile_specs] == specs


def test_ethos_u_is_simulated_only_from_a_graph_that_gives_its_very_payload():
    model, inputs = nn.Conv2d(3, 4, 1), (torch.randn(1, 3, 4, 4),)
    backend = available("ethos-u")
    (lowered,) = delegates(lower_twice(backend, model, inputs, "int8")[0])
    lowered._processed_bytes += b"\0"

    with pytest.raises(NotSimulatedError, match="compiles otherwise"):
        backend.compiled_from(lowered)


def tapped_on_vgf(forward, taps=None):
    backend, inputs = available("vgf"), (torch.randn(4, 8),)
    exported = torch.export.export(model := Function(forward), inputs)
    partitioner = ettap.TappingPartitioner(backend.partitioner(False), taps)
    return Lowering(backend, [partitioner]).program({"forward": exported}), model, inputs


def test_the_wrapper_alone_taps_a_repeated_computation_once(tmp_path):
    program, model, inputs = tapped_on_vgf(lambda self, x: x.exp() * x.exp().sin())

    ettap.save_etrecord(program, tmp_path / "m.etrecord", inputs)

    torch.testing.assert_close(ettap.run(program, inputs)[0], model(*inputs), atol=5e-3, rtol=5e-3)


@pytest.mark.filterwarnings("ignore::ettap.EttapWarning")
def test_no_record_is_written_of_merged_taps_and_the_error_gives_the_way_out(tmp_path):
    def forward(self, x):
        return x.exp().view(-1).view(4, 8).sin() + (x.exp() * 1).cos()

    program, model, inputs = tapped_on_vgf(forward)
    with pytest.raises(ettap.EttapError, match="merged some taps") as caught:
        ettap.save_etrecord(program, record := tmp_path / "m.etrecord", inputs)
    assert not record.exists()

    advised = eval(re.search(r"taps=(.*\)),", str(caught.value))[1])
    program, *_ = tapped_on_vgf(forward, advised)
    ettap.save_etrecord(program, record, inputs)
    torch.testing.assert_close(ettap.run(program, inputs)[0], model(*inputs), atol=5e-3, rtol=5e-3)
