"""`ettap setup arm` where it cannot work, and --device before it. Nothing here downloads."""

import sys

import pytest

import ettap
from ettap.arm_setup import sources
from ettap.arm_setup.install import Installation
from ettap.targets import emulator
from tests.support.nets import mlp
from tests.test_cli import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="QEMU's user mode needs Linux.")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """On a system that has only the programs that a test puts into `bin`."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (tmp_path / "bin").mkdir()
    return tmp_path / "data" / "ettap"


def install(folder, name, script):
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / name).chmod(0o755)


@pytest.mark.parametrize("device", ["arm", "cortex-a76", "Cortex A53", "a710"])
def test_a_core_that_is_not_set_up_names_the_command(device, home):
    with pytest.raises(ettap.EttapError, match="Run `ettap setup arm` once"):
        ettap.diagnose(*mlp(), device=device)

    assert not any(home.iterdir())


def test_another_core_is_told_which_there_are():
    with pytest.raises(ettap.EttapError, match="cortex-a53, cortex-a76, cortex-a710, or arm"):
        ettap.diagnose(*mlp(), device="cortex-x3")


@pytest.mark.parametrize(
    ("cores", "is_taken"), [("cortex-a53 cortex-a76 max", False), (" ".join(emulator.CORES), True)]
)
def test_the_systems_qemu_is_taken_only_if_it_has_every_core(cores, is_taken, tmp_path):
    install(tmp_path, "qemu-aarch64", f"echo {cores}; exit 1")

    assert bool(sources.qemu().found) == is_taken


def test_without_tools_or_micromamba_it_says_what_to_install():
    result = command("setup", "arm")

    assert result.exit_code == 2 and "Install micromamba" in result.stderr


def test_on_another_system_it_says_what_works(monkeypatch):
    monkeypatch.setattr(emulator, "sys", type("sys", (), {"platform": "darwin"}))

    result = command("setup", "arm")

    assert result.exit_code == 2 and "Apple silicon" in result.stderr and "adb" in result.stderr


def test_a_failure_leaves_nothing_half_made(home, tmp_path, monkeypatch):
    install(tmp_path, "micromamba", '/bin/mkdir -p "$5/bin"; echo No network.; exit 1')
    monkeypatch.setattr(sources, "unpack_wheel", lambda folder: folder)

    result = command("setup", "arm")

    assert result.stdout.startswith(f"Installing into {home}")
    assert result.exit_code == 2 and "No network." in result.stderr
    assert not any(home.iterdir())


def test_force_installs_anew_and_tests_each_core(tmp_path, monkeypatch):
    install(tmp_path, "micromamba", "exit 1")
    (folder := emulator.emulator_folder()).mkdir()
    (folder / emulator.QEMU).touch()
    made = []
    monkeypatch.setattr(Installation, "make", lambda plan, progress: made.append(plan.folder))
    monkeypatch.setattr(emulator.EmulatedCore, "refusal", lambda core: "")

    result = command("setup", "arm", "--force")

    assert (result.exit_code, made) == (0, [folder])
    assert result.stdout.count("it gives the known answers") == len(emulator.CORES)
