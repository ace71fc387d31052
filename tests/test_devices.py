"""Runs through a runner, and the file that shipped."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap.devtools.cli import app
from ettap.devtools.report.types import Runs
from tests.support.lowering import lower, lower_tapped
from tests.support.nets import Counter, mlp
from tests.support.reports import named

SCRIPT = shlex.join([sys.executable, str(Path(__file__).with_name("support") / "runner.py")])
START = SCRIPT + " --model_path {pte} --inputs {inputs}"
RUNNER = START + " --output_file {output}"
DUMPING = (
    START
    + " --etdump_path {etdump} --debug_output_path {debug_buffer}"
    + " --debug_buffer_size {debug_buffer_size}"
)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    torch.manual_seed(0)
    model, inputs = mlp()
    with planted(Fault("first")):
        program = lower_tapped(model, inputs)
    record = tmp_path_factory.mktemp("faulty") / "m.etrecord"
    ettap.save_etrecord(program, record, inputs)
    return program, inputs, record


def test_an_etdump_and_outputs_give_the_same_report_as_the_host(faulty, tmp_path, monkeypatch):
    program, inputs, record = faulty
    # Nothing in a path may be read by a shell.
    (scratch := tmp_path / "a b; $(touch hacked) 'c").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    files = {"etdump": tmp_path / "m.etdp", "debug_buffer": tmp_path / "m.bin"}

    ettap.run(program, inputs, runner=DUMPING, **files)
    ettap.run(program.buffer, etrecord=record, runner=RUNNER, save_outputs=tmp_path / "run")

    on_host = ettap.analyze(record, outputs=ettap.run(program, inputs, taps_as_outputs=True))
    assert named(on_host) == [("first", "backend")]
    assert ettap.analyze(record, **files) == on_host
    assert ettap.analyze(record, outputs=tmp_path / "run") == on_host


def test_dynamic_sizes_come_back_from_bare_bytes():
    model, inputs = mlp()
    program = lower_tapped(model, inputs, dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    x = torch.randn(3, 8)

    result = ettap.run(program, (x,), runner=RUNNER + " --batch 3", taps_as_outputs=True)

    torch.testing.assert_close(
        (result[0], result.taps["aten_tanh_default"]), (model(x), model[:2](x))
    )


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (RUNNER + " --misbehave fail", r"(?s)exit code 1.*no devices found"),
        (RUNNER + " --misbehave hang", "did not finish within 1 s"),
        (RUNNER + " --misbehave silent", r"without writing output-0\.bin"),
        (RUNNER + " --misbehave short", r"output-0\.bin has 60 bytes, but .* takes 64"),
        (DUMPING + " --misbehave short", "debug buffer is too small"),
        (START, r"needs a runner with \{output\}"),
        (RUNNER + " {model}", r"unknown field \{model\}"),
        ("no-such-runner {pte}", "not found"),
        ("adb 'shell {pte}", "no command"),
        (SCRIPT, r"needs \{pte\}"),
    ],
)
def test_a_runner_that_goes_wrong_gets_a_clear_error(faulty, runner, message, tmp_path):
    program, inputs, _ = faulty
    files = (
        {"etdump": tmp_path / "m.etdp", "debug_buffer": tmp_path / "m.bin"}
        if "{etdump}" in runner
        else {}
    )

    with pytest.raises(ettap.EttapError, match=message):
        ettap.run(program, inputs, runner=runner, timeout=1 if "hang" in runner else None, **files)

    assert not list(tmp_path.iterdir())


def test_state_cannot_carry_over_between_a_runners_calls():
    inputs = (torch.randn(2, 4),)

    with pytest.raises(ettap.EttapError, match="Give one call"):
        ettap.run(lower_tapped(Counter(0), inputs), [inputs, inputs], runner=RUNNER)


def test_a_stored_run_that_is_cut_short_or_foreign_is_refused(faulty, tmp_path):
    program, inputs, record = faulty
    ettap.run(lower_tapped(*mlp(gate=torch.nn.ReLU())), inputs, save_outputs=tmp_path / "foreign")
    ettap.run(program, inputs, save_outputs=tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-9])

    with pytest.raises(ettap.EttapError, match="another program"):
        ettap.analyze(record, outputs=tmp_path / "foreign")
    with pytest.raises(ettap.EttapError, match="cannot be read as a run"):
        ettap.analyze(record, outputs=tmp_path / "cut")


def test_the_commands_for_two_machines(tmp_path, monkeypatch):
    def command(text, *more):
        return CliRunner().invoke(app, [*text.split(), *more])

    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(*mlp()), "m.pt2")

    with planted(Fault("last")):
        assert command("lower m.pt2 --pte m.pte --etrecord m.etrecord").exit_code == 0
    assert command("run m.pte --etrecord m.etrecord --outputs run --runner", RUNNER).exit_code == 0
    result = command("analyze m.etrecord --outputs run")

    assert (result.exit_code, result.stdout.split()[:2]) == (1, ["FAULTY:", "last"])
    assert "--force" in command("lower m.pt2 --pte m.pte --etrecord other").stderr


def test_a_fault_that_comes_and_goes_on_the_device_only():
    model, inputs = mlp()
    shipped = lower(model, inputs).buffer

    report = ettap.diagnose(
        model, inputs, shipped=shipped, runner=RUNNER + " --misbehave flaky", check_fidelity=False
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
