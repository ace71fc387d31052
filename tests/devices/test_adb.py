"""`--device adb`, against an adb whose phone is a folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap.cli import app
from tests.support.backends import available
from tests.support.lowering import lower_tapped, same_bits
from tests.support.nets import decode_loop, mlp
from tests.support.reports import named
from tests.support.runners import FLAGS, script

pytestmark = pytest.mark.slow

PROGRAMS = {
    "getprop": """case $1 in *manufacturer) echo samsung;; *product.model) echo SM-S921B;;
        *soc.model) echo SM8650;; *release) echo 14;; esac""",
    "dumpsys": "echo Display 0; echo 'GLES: Qualcomm, Adreno (TM) 750, OpenGL ES 3.2 V@0762.10'",
    "logcat": 'case "$*" in -d*--pid=[1-9]*) echo Out of VTCM;; esac',
}


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def phone(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("phone")
    for name in ("bin", "tmp", "host"):
        (folder / name).mkdir()
    for name, text in PROGRAMS.items():
        executable(folder / "bin" / name, text)
    executable(folder / "host" / "adb", f'exec {script("adb.py")} "$@"')
    (folder / "serials").write_text("R5CX")
    monkeypatch.setenv("PHONE", str(folder))
    monkeypatch.setenv("PATH", f"{folder / 'host'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return folder


def moved(phone, verb):
    calls = map(json.loads, (phone / "calls").read_text().splitlines())
    return [Path(path).name for call in calls if call[2:3] == [verb] for path in call[3:-1]]


def test_a_fault_on_the_phone_is_named(phone, own):
    model, calls, shapes = decode_loop()

    with planted(Fault("query", size=0.1)):
        report = ettap.diagnose(model, calls, dynamic_shapes=shapes, runner=own, device="adb")

    assert named(report) == [("query", "backend")]
    assert "samsung SM-S921B (SM8650; Android 14; driver Qualcomm, Adreno (TM) 750" in str(report)
    # Two programs, each run twice.
    assert moved(phone, "push") == [own.name, "model.pte", "in", "in", "model.pte", "in", "in"]
    assert moved(phone, "pull") == ["out"] * 4
    assert [path.name[:6] for path in (phone / "tmp" / "ettap").iterdir()] == ["tools-"]


@pytest.mark.parametrize("kind", ["executor_runner", "qnn_executor_runner", "template"])
def test_the_stock_runners_on_the_phone(phone, runners, kind):
    model, calls, shapes = decode_loop((2, 2))
    program = lower_tapped(model, calls[0], dynamic_shapes=shapes)
    shutil.copy(runners["executor_runner"], phone / "tmp" / "mine")

    results = ettap.run(program, calls, runner=runners.get(kind, "mine" + FLAGS), device="adb")

    assert same_bits(results[1], ettap.run(program, calls)[1])


def test_the_run_keeps_the_phones_name(phone, own, faulty, tmp_path):
    program, _, record = faulty
    (phone / "serials").write_text("R5CX 10.0.0.2:5555")
    shutil.copy(own, phone / "tmp" / "ettap_runner")
    (tmp_path / "m.pte").write_bytes(program.buffer)
    words = ["run", tmp_path / "m.pte", "--etrecord", record, "--outputs", tmp_path / "m.run"]

    unclear = CliRunner().invoke(app, [*map(str, words), "--device", "adb"])
    chosen = CliRunner().invoke(app, [*map(str, words), "--device", "adb:10.0.0.2:5555"])

    assert (unclear.exit_code, chosen.exit_code) == (2, 0)
    assert "more than one device" in unclear.stderr and "adb:SERIAL" in unclear.stderr
    assert "It ran on samsung SM-S921B" in str(ettap.analyze(record, outputs=tmp_path / "m.run"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kill -ABRT $$", r"(?s)killed by SIGABRT.*Out of VTCM"),
        ("exec sleep 60", "did not finish within 1 s"),
        ("exit 126", "Build it with the NDK"),
    ],
)
def test_a_failure_on_the_phone(phone, faulty, text, message, tmp_path):
    runner = executable(tmp_path / "ettap_runner", text)

    with pytest.raises(ettap.EttapError, match=message):
        ettap.run(*faulty[:2], runner=runner, device="adb", timeout=1 if "sleep" in text else 60)


@pytest.mark.backends
def test_qnn_on_the_phone(phone, own, tmp_path, monkeypatch):
    """The phone is this machine, so the SDK's Android libraries are stood in for by its own."""
    host = available("qnn").libraries([], False)[0].parent.resolve()
    executable(phone / "bin" / "getprop", "echo SM8750")
    log = tmp_path / "paths"
    line = f'echo "$ADSP_LIBRARY_PATH" > {log}; LD_LIBRARY_PATH={host} exec "{own}" "$@"'
    options = {
        "backend": "qnn",
        "device": "adb",
        "runner": executable(tmp_path / "ettap_runner", line),
    }
    with pytest.raises(ettap.EttapError, match="Set QNN_SDK_ROOT to a whole SDK"):
        ettap.diagnose(*mlp(), **options)
    names = [f"aarch64-android/libQnn{n}.so" for n in ("System", "Htp", "HtpPrepare", "HtpV79Stub")]
    files = [tmp_path / "lib" / n for n in (*names, "hexagon-v79/unsigned/libQnnHtpV79Skel.so")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))

    report = ettap.diagnose(*mlp(), **options)

    assert (report.verdict, report.fidelity) == ("healthy", "bitwise")
    tools = Path(log.read_text().split(";")[0])
    assert {path.name for path in tools.glob("*.so")} == {file.name for file in files}


@pytest.mark.backends
def test_a_runner_here_finds_qnns_libraries(own, monkeypatch):
    available("qnn")
    monkeypatch.setenv("QNN_SDK_ROOT", "")  # As a script that restores its environment leaves it.

    assert ettap.diagnose(*mlp(), backend="qnn", runner=own).verdict == "healthy"


def test_a_pulled_cable_is_not_the_models_fault(phone, tmp_path):
    runner = executable(tmp_path / "ettap_runner", f": > {phone / 'serials'}")

    with pytest.raises(ettap.EttapError, match="'R5CX' not found") as error:
        ettap.diagnose(*mlp(), runner=runner, device="adb")

    assert not isinstance(error.value, ettap.errors.RunError)


@pytest.mark.parametrize(
    ("device", "message"),
    [("adb", "no runner in /data/local/tmp"), ("adb:other", "not found"), ("usb", "adb:SERIAL")],
)
def test_what_is_missing_is_named(phone, faulty, device, message):
    with pytest.raises(ettap.EttapError, match=message):
        ettap.run(*faulty[:2], device=device)
