"""The file that shipped."""

import pytest

import ettap
from benchmarks.faults import Fault, planted
from ettap.report.types import Runs
from tests.support.lowering import lower
from tests.support.nets import mlp
from tests.support.reports import named
from tests.support.runners import misbehaving


def test_a_fault_that_comes_and_goes_on_the_device_only(runners):
    model, inputs = mlp()
    shipped = lower(model, inputs).buffer

    report = ettap.diagnose(
        model, inputs, shipped=shipped, runner=misbehaving("flaky", runners), check_fidelity=False
    )

    assert (report.verdict, report.culprits, report.shipped.wrong_on) == ("faulty", [], "device")
    assert (
        report.shipped.host.wrong,
        report.shipped.device.wrong,
        report.shipped.device.count,
    ) == (0, 1, 2)
    assert "comes and goes" in str(report)


def test_the_host_shows_the_devices_fault_and_names_it(tmp_path):
    model, inputs = mlp()
    with planted(Fault("first", size=0.2)):
        (tmp_path / "app.pte").write_bytes(lower(model, inputs).buffer)
        (seen,) = ettap.run(tmp_path / "app.pte", inputs)
        report = ettap.diagnose(
            model, inputs, shipped=tmp_path / "app.pte", device_outputs=seen.numpy().tobytes()
        )

    assert (named(report), report.shipped.wrong_on) == ([("first", "backend")], "both")
    assert "the host shows the same fault" in str(report)


@pytest.mark.parametrize(
    ("host_error", "device_error", "where", "words"),
    [
        (0, 0, "neither", "HEALTHY"),
        (0, 0.1, "device", "run the taps on the device"),
        (0.1, 0, "host", "made otherwise"),
        (0.1, -0.1, "both, differently", "otherwise on the device"),
    ],
)
def test_where_the_shipped_file_is_wrong(host_error, device_error, where, words):
    model, inputs = mlp()
    with planted(Fault("last", "bias", host_error)):
        shipped = lower(model, inputs).buffer
    seen = model(*inputs).detach() + device_error

    report = ettap.diagnose(
        model, inputs, shipped=shipped, device_outputs=[seen], repeat=3, check_fidelity=False
    )

    assert (report.shipped.wrong_on, report.culprits) == (where, [])
    assert report.shipped.host == Runs(3, 3 if host_error else 0, report.shipped.host.sqnr)
    assert words in str(report)
