"""The kit passes XNNPACK, and fails it when it is broken on purpose."""

import dataclasses
from importlib.metadata import EntryPoint
from unittest import mock

import pytest
import torch
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir.dialects._ops import ops
from typer.testing import CliRunner

import ettap
from ettap import backends
from ettap.backends.xnnpack import XNNPACK
from ettap.cli import app
from ettap.conformance import checks
from ettap.conformance.checks import ConformanceChecks, _classify
from ettap.testing import BackendSuite
from tests.support.nets import mlp

pytestmark = pytest.mark.slow

FLOAT_ONLY = dataclasses.replace(XNNPACK, quantizers={})
NO_RULES = dataclasses.replace(FLOAT_ONLY, name="careless", fusion=backends.FusionRules(()))


class TestXnnpack(BackendSuite):
    backend = "xnnpack"


def broken(edit):
    """XNNPACK, after `edit` has had its way with the outputs of each tapped delegate."""
    preprocess = XnnpackBackend.preprocess

    def spoil(program, specs):
        output = program.graph.output_node()
        if len(outputs := list(output.args[0])) > 1:
            with program.graph.inserting_before(output):
                edit(outputs)
            output.args = (tuple(outputs),)
            for spec, node in zip(program.graph_signature.output_specs, outputs, strict=False):
                spec.arg.name = node.name
            del program.graph_signature.output_specs[len(outputs) :]
            program.graph_module.recompile()
        return preprocess(program, specs)

    return mock.patch.object(XnnpackBackend, "preprocess", staticmethod(spoil))


def call(op, node, *args):
    new = node.graph.call_function(op, (node, *args))
    new.meta["val"] = op(node.meta["val"], *args)
    return new


def swap(outputs):
    outputs[1], outputs[2] = outputs[2], outputs[1]


def drop(outputs):
    del outputs[1]


def leave_channels_last(outputs):
    last = call(ops.edge.aten.view_copy.default, outputs[1], [4, 60])
    outputs[1] = call(
        ops.edge.aten.view_copy.default,
        call(ops.edge.aten.permute_copy.default, last, [1, 0]),
        [1, 4, 6, 10],
    )


def negate_a_tap(outputs):
    outputs[1] = call(ops.edge.aten.neg.default, outputs[1])


def negate_the_result(outputs):
    outputs[-1] = call(ops.edge.aten.neg.default, outputs[-1])


@pytest.mark.parametrize(
    ("edit", "failing", "passing"),
    [
        (swap, ["order"], ["arrival", "layout", "values", "results"]),
        (drop, ["arrival", "results"], []),
        (leave_channels_last, ["layout"], ["arrival", "order", "values", "results"]),
        (negate_a_tap, ["values", "operators"], ["order", "layout", "dtype", "results"]),
        (negate_the_result, ["results"], ["arrival"]),
    ],
)
def test_a_broken_backend_fails_the_right_check(edit, failing, passing):
    kit = ConformanceChecks(FLOAT_ONLY)

    with broken(edit):
        statuses = [kit.check(name).status for name in failing + passing]

    assert statuses == ["failed"] * len(failing) + ["passed"] * len(passing)


def test_half_precision_bytes_in_a_float_tensor_are_a_dtype_mistake():
    right = torch.randn(2, 8)
    written = torch.cat([right.half().flatten(), torch.zeros(16).half()]).view(torch.float32)

    assert _classify("tap", written.view(2, 8), {"tap": right})[0] == "dtype"


def test_the_command_names_the_fusions_that_the_rules_miss(monkeypatch):
    monkeypatch.setattr(checks, "PRODUCERS", ["convolution"])
    monkeypatch.setattr(checks, "CONSUMERS", ["batch_norm", "relu", "sigmoid"])

    result = CliRunner().invoke(app, ["check-backend", f"{__name__}:NO_RULES"])

    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1] == (
        "failed  The rules know every fusion: it fuses convolution with batch_norm; "
        "it fuses convolution with relu"
    )


@pytest.fixture
def third_party(monkeypatch):
    point = EntryPoint("careless", f"{__name__}:NO_RULES", "ettap.backends")
    monkeypatch.setattr(backends, "entry_points", lambda group: [point])
    backends.known_backends.cache_clear()
    yield
    backends.known_backends.cache_clear()


def test_an_entry_point_adds_a_backend(third_party):
    assert backends.backend_for("XnnpackBackend").name == "careless"
    assert ettap.diagnose(*mlp(), backend="careless", check_fidelity=False).verdict == "healthy"


def test_doctor_gives_the_next_step(monkeypatch):
    def no_sdk():
        raise ettap.EttapError("Install the SDK.")

    unusable = dataclasses.replace(XNNPACK, name="absent", set_up=no_sdk)
    monkeypatch.setattr(backends, "known_backends", lambda: (XNNPACK, unusable))

    result = CliRunner().invoke(app, ["doctor"])

    rows = [" ".join(line.split()) for line in result.stdout.splitlines()[2:]]
    *rows, emulator = rows
    assert (result.exit_code, rows) == (0, ["xnnpack yes yes", "absent no no Install the SDK."])
    assert emulator.startswith("--device arm yes no") and "`ettap setup arm`" in emulator


def test_qnn_without_an_sdk_downloads_nothing(monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setattr("ettap.backends.qnn.find_spec", lambda name: None)

    with pytest.raises(ettap.EttapError, match="never downloads"):
        backends.QNN.set_up.__wrapped__()


def test_a_tap_that_is_wrong_only_on_its_way_out_blames_no_layer():
    with broken(negate_a_tap):
        report = ettap.diagnose(*mlp(middle=torch.nn.Linear(16, 16)))

    assert (report.verdict, report.fidelity) == ("healthy", "bitwise")
    assert [row.status for row in report.rows] == ["ok", "unreliable", "ok", "ok"]
