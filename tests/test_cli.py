import re
import shlex
import subprocess
import sys

import numpy
import pytest
import torch
import typer
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap import demo
from ettap.cli import app
from tests.support import wrong_cases
from tests.support.lowering import inspector, lower_tapped
from tests.support.nets import mlp


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def pt2(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "my model.pt2"
    torch.export.save(torch.export.export(*mlp()), path)
    return path


def test_help_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from ettap.cli import main; main()"

    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)

    assert (done.returncode, "diagnose" in done.stdout) == (0, True), done.stderr


def test_a_healthy_pt2_with_its_own_inputs(pt2, tmp_path):
    result = command("diagnose", pt2, "--backend", "xnnpack", "--json", tmp_path / "r.json")

    assert (result.exit_code, result.stdout[:8]) == (0, "HEALTHY:")
    assert ettap.Report.load(tmp_path / "r.json").fidelity == "bitwise"


def test_the_demo_names_its_softmax():
    wrong_cases.skip_unless_wrong(*demo.build())

    result = command("demo")

    assert result.exit_code == 0, result.stderr
    assert "FAULTY: attention.weigh, demo.py line" in result.stdout


def test_a_faulty_model_from_a_factory():
    wrong_cases.skip_unless_wrong(*wrong_cases.wrong_axis())

    result = command("diagnose", "tests.support.wrong_cases:wrong_axis", "--no-check-fidelity")

    assert result.exit_code == 1
    assert result.stdout.startswith("FAULTY: bad is computed wrongly by XNNPACK.")


def test_without_real_inputs_the_exit_code_is_3_and_with_them_0(tmp_path):
    exported = torch.export.export(*mlp())
    exported.example_inputs = None
    torch.export.save(exported, tmp_path / "m.pt2")
    numpy.save(tmp_path / "x.npy", torch.randn(4, 8).numpy())

    assert command("diagnose", tmp_path / "m.pt2").exit_code == 3
    flags = ["--inputs", tmp_path / "x.npy", "--quantize", "int8", "--all-rows"]
    with_inputs = command("diagnose", tmp_path / "m.pt2", *flags)
    assert (with_inputs.exit_code, "quantization losses" in with_inputs.stdout) == (0, True)


def test_analyze(tmp_path):
    model, inputs = mlp()
    inspector(lower_tapped(model, inputs), inputs, tmp_path)
    run = ["analyze", tmp_path / "m.etrecord", "--etdump", tmp_path / "m.etdp"]

    assert command(*run, "--debug-buffer", tmp_path / "m.bin").exit_code == 0
    assert command(*run).exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.pt2"], "does not exist"),
        (["no.such.module:build"], "ModuleNotFoundError"),
        (["builtins:dict"], "returned dict"),
        (["{pt2}", "--inputs", __file__], "no inputs file"),
        (["{pt2}", "--backend", "gpu"], "Unknown backend"),
        (["{pt2}", "--json", "no/such/r.json"], "folder does not exist"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(pt2, arguments, message):
    result = command("diagnose", *(argument.format(pt2=pt2) for argument in arguments))

    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line


def test_the_next_command_can_be_typed_as_it_is(pt2):
    with planted(Fault("last")):
        result = command("diagnose", pt2, "--backend", "xnnpack", "--json", pt2.with_name("r.json"))

    (culprit,) = ettap.Report.load(pt2.with_name("r.json")).culprits
    fix, repro = map(shlex.split, re.findall("`(.*?)`", result.stdout))
    assert "ettap fix MODEL" in culprit.advice
    assert fix == ["ettap", "fix", str(pt2), "--backend", "xnnpack"]
    assert repro[:3] == ["ettap", "repro", str(pt2)]
    assert (result.exit_code, "MODEL" in result.output) == (1, False)


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_has_every_flag_whole_within_80_columns(name):
    shown = CliRunner().invoke(app, [name, "--help"], terminal_width=78).stdout

    options = typer.main.get_command(app).commands[name].params
    flags = {
        flag for each in options for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
    }
    assert flags <= set(re.split(r"[\s,]+", shown))
    assert max(map(len, shown.splitlines())) <= 80


def test_help_begins_with_the_common_flags():
    shown = command("diagnose", "--help").stdout

    order = ("Common options:", "--backend", "--inputs", "Quantization:", "Advanced:", "--trust")
    assert sorted(
        order, key=lambda word: shown.index(f" {word}" if word[0] == "-" else word)
    ) == list(order)


def test_a_healthy_report_is_a_few_lines_and_its_table_comes_on_request(pt2, tmp_path):
    short = command("diagnose", pt2, "--json", tmp_path / "r.json").stdout
    full = command("show", tmp_path / "r.json", "--all-rows").stdout

    assert len(short.splitlines()) <= 6 and "accumulated" not in short and "--all-rows" in short
    assert re.search(r"^\w+ +linear[a-z ]* XNNPACK ", full, re.MULTILINE)
    assert ettap.Report.load(tmp_path / "r.json").in_full().split() == full.split()


def test_each_method_has_its_own_outputs_line():
    model, inputs = mlp()
    methods = {
        "right": torch.export.export(model, inputs),
        "wrong": torch.export.export(*wrong_cases.wrong_axis()),
    }
    wrong_cases.skip_unless_wrong(*wrong_cases.wrong_axis())

    report = ettap.diagnose(methods, check_fidelity=False)

    shown = dict(re.findall(r"^Outputs of (\w+): (\S+)", str(report), re.MULTILINE))
    assert float(shown["wrong"]) < 40 < float(shown["right"].replace("exact", "inf"))
    assert "Outputs:" not in str(report)
