import re
import shlex
import subprocess
import sys

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap.cli import app
from ettap.cli.loading import load_calls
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
    with_inputs = command(
        "diagnose", tmp_path / "m.pt2", "--inputs", tmp_path / "x.npy", "--quantize", "int8"
    )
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


class Pair(nn.Module):
    def forward(self, second, first):
        return second - first


A, B = torch.arange(6.0).reshape(2, 3), torch.ones(2, 3)
WRITERS = {
    "tuple.pt": lambda path: torch.save((A, B), path),
    "list.pt": lambda path: torch.save([A, B], path),
    "calls.pt": lambda path: torch.save([(A, B)], path),
    "dict.pt": lambda path: torch.save({"first": B, "second": A}, path),
    "named.npz": lambda path: numpy.savez(path, first=B, second=A),
    "plain.npz": lambda path: numpy.savez(path, numpy.asfortranarray(A), B.numpy().astype(">f4")),
    "named.safetensors": lambda path: safetensors.torch.save_file({"first": B, "second": A}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_inputs_files_give_the_inputs_in_the_models_order(name, tmp_path):
    WRITERS[name](tmp_path / name)

    torch.testing.assert_close(load_calls([tmp_path / name], Pair()), [(A, B)], check_stride=True)

    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:70])
    with pytest.raises(ettap.EttapError, match="cut short"):
        load_calls([tmp_path / name], Pair())


def test_one_file_for_each_input_or_for_each_call(tmp_path):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path, tensor in zip(paths, (A, B), strict=True):
        numpy.save(path, tensor.numpy())

    torch.testing.assert_close(load_calls(paths, Pair()), [(A, B)])
    torch.testing.assert_close(load_calls(paths, nn.Tanh()), [(A,), (B,)])


def test_tensors_under_other_names_are_not_guessed_at(tmp_path):
    safetensors.torch.save_file({"a": A, "b": B}, tmp_path / "x.safetensors")

    with pytest.raises(ettap.EttapError, match="inputs are second, first"):
        load_calls([tmp_path / "x.safetensors"], Pair())


def test_an_inputs_file_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(Touches(), tmp_path / "x.pt")

    with pytest.raises(ettap.EttapError, match="can run code"):
        load_calls([tmp_path / "x.pt"], Pair())
    assert not (tmp_path / "touched").exists()


def test_the_next_command_can_be_typed_as_it_is(pt2):
    with planted(Fault("last")):
        result = command("diagnose", pt2, "--backend", "xnnpack", "--json", pt2.with_name("r.json"))

    (culprit,) = ettap.Report.load(pt2.with_name("r.json")).culprits
    fix, repro = map(shlex.split, re.findall("`(.*?)`", result.stdout))
    assert "ettap fix MODEL" in culprit.advice
    assert fix == ["ettap", "fix", str(pt2), "--backend", "xnnpack"]
    assert repro[:3] == ["ettap", "repro", str(pt2)]
    assert (result.exit_code, "MODEL" in result.output) == (1, False)
