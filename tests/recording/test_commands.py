import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ettap
from benchmarks.faults import Fault, planted
from tests.support.nets import mlp
from tests.test_cli import command

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from tests.support import nets, wrong_cases

torch.manual_seed(0)
model, inputs = {model}
{before}
exported = torch.export.export(model, inputs)
program = {flow}.to_executorch()
with open(sys.argv[1] if sys.argv[1:] else "model.pte", "wb") as file:
    file.write(program.buffer)
{after}
"""
AT_ONCE = "to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])"
IN_STEPS = "to_edge(exported).to_backend(XnnpackPartitioner())"
CHECK = """
from executorch.runtime import Runtime
x = torch.randn(4, 8)
(y,) = Runtime.get().load_program(program.buffer).load_method("forward").execute([x])
torch.testing.assert_close(y, model(x))
"""
EXPORT = ("--", "python", "export.py")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def script(model="nets.mlp()", flow=AT_ONCE, before="", after=""):
    Path("export.py").write_text(SCRIPT.format(model=model, flow=flow, before=before, after=after))


def process(*words):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)


def test_the_command_writes_the_same_bytes_as_alone():
    script(after="import os; os.chdir('..'); print('done', __name__); os._exit(0)")

    process("-c", "import os, runpy; os._exit = exit; runpy.run_path('export.py')")
    done = process("-m", "ettap", "diagnose", "--json", "r.json", *EXPORT, "--json")

    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("done __main__\nHEALTHY")
    assert Path("--json").read_bytes() == Path("model.pte").read_bytes()
    assert ettap.Report.load("r.json").builds == 1


def test_a_crash_in_native_code_is_diagnosed():
    script(
        before="""
import os
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
own = XnnpackBackend.preprocess
def preprocess(program, specs):
    return os.abort() if "aten.tanh" in str(program.graph) else own(program, specs)
XnnpackBackend.preprocess = preprocess
"""
    )

    done = process("-m", "ettap", "diagnose", *EXPORT)

    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("FAULTY: act makes lowering to XNNPACK fail")
    assert "SIGABRT" in done.stdout


@pytest.mark.parametrize(
    "words", [["python3", "-u", "-m", "export"], ["export.py"], ["python", "-c", "import export"]]
)
def test_the_ways_to_run_python(words, monkeypatch):
    monkeypatch.delitem(sys.modules, "export", raising=False)
    script()

    result = command("lower", "--pte", "t.pte", "--etrecord", "t.etrecord", "--", *words)

    sys.modules.pop("export", None)
    assert result.exit_code == 0, result.output
    assert all(Path(name).exists() for name in ("model.pte", "t.pte", "t.etrecord"))


@pytest.mark.parametrize(
    "words, message",
    [
        (["python", "-c", "print(1)"], "Nothing was lowered"),
        (["python", "-c", "raise SystemExit(1)"], "failed with exit code 1"),
        (["python", "-c", "1 / 0"], "ZeroDivisionError"),
        (["python", "missing.py"], "does not exist"),
        (["python", "-m", "no_such_module"], "no module"),
        (["python export.py"], "without quotes"),
        (["sh", "export.sh"], "no Python program"),
        (["A=1", "python", "export.py"], "variables and launchers before ettap"),
        (["pytest", "--version"], "Nothing was lowered"),
        ([], "Give either a model or a command"),
    ],
)
def test_a_command_that_gives_no_lowering_exits_with_2(words, message):
    result = command("diagnose", "--", *words)

    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_a_model_after_the_dashes_is_still_a_model():
    torch.export.save(torch.export.export(*mlp()), "-m.pt2")

    assert command("diagnose", "--no-check-fidelity", "--", "-m.pt2").exit_code == 0


def test_a_failure_after_lowering_counts_only_if_a_fault_explains_it():
    script(after=CHECK)
    with planted(Fault("last")):
        own_check = command("diagnose", *EXPORT)
    script(after=CHECK + "raise OSError('disk full')")
    other = command("diagnose", *EXPORT)

    assert (own_check.exit_code, other.exit_code) == (1, 2)
    assert "`ettap fix -- python export.py`" in own_check.stdout
    assert not any(
        line.endswith(" ") for line in own_check.stdout.split("\nOutputs")[0].splitlines()
    )


@pytest.mark.parametrize("flow", [AT_ONCE, IN_STEPS])
def test_apply_writes_the_program_that_fix_verified(flow):
    script(flow=flow, after=CHECK + "sys.exit(int(sys.argv[2]) if sys.argv[2:] else 0)")

    with planted(Fault("last")):
        fixed = command("fix", "--save", "my fix.json", "--out", "out.pte", *EXPORT)
        advised = shlex.split(fixed.stdout.split("Next: ettap ")[1].splitlines()[0])
        applied = command(*advised, "mended.pte", 7)

    assert (fixed.exit_code, applied.exit_code) == (0, 7), fixed.output + applied.output
    assert Path("mended.pte").read_bytes() == Path("out.pte").read_bytes()
    change = json.loads(Path("my fix.json").read_text())["methods"]["forward"]["change"]
    assert change == {"off": [{"module": "last"}]}


@pytest.mark.parametrize(
    "other, message",
    [
        ({"before": "model.first.weight.data.mul_(2)"}, None),
        ({"model": "nets.mlp(more=torch.nn.ReLU())"}, "has changed"),
        ({"flow": "to_edge(exported)"}, "has changed"),
        ({"before": "sys.exit()"}, "made no such program"),
    ],
)
def test_a_fix_is_refused_once_it_no_longer_matches(other, message):
    script()
    with planted(Fault("last")):
        assert command("fix", "--save", "fix.json", *EXPORT, "first.pte").exit_code == 0
    script(**other)

    result = command("apply", "fix.json", *EXPORT)

    assert (result.exit_code, Path("model.pte").exists()) == ((2, False) if message else (0, True))
    assert (message or "Mended forward") in result.stderr


def test_a_crash_is_searched_reduced_and_mended():
    script("wrong_cases.fails_to_lower()")

    results = [
        command(*words, *EXPORT) for words in (["ablate"], ["repro"], ["fix", "--save", "f"])
    ]

    assert [result.exit_code for result in results] == [1, 0, 0], [r.output for r in results]
    assert not Path("model.pte").exists()
    assert (command("apply", "f", *EXPORT).exit_code, Path("model.pte").exists()) == (0, True)


def test_the_second_of_two_lowerings_is_mended_alone():
    first = f"exported = torch.export.export(model, inputs); first = {AT_ONCE}.to_executorch()"
    script(before=first, after="open('first.pte', 'wb').write(first.buffer)")

    with planted(Fault("last")):
        listed = command("fix", *EXPORT)
        unmended = Path("first.pte").read_bytes()
        command("fix", "--lowering", 2, "--save", "fix.json", *EXPORT)
        assert command("apply", "fix.json", *EXPORT).exit_code == 0

    assert (listed.exit_code, "2 lowering(s)" in listed.stderr) == (2, True)
    assert Path("first.pte").read_bytes() == unmended != Path("model.pte").read_bytes()


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"format": "ettap-fix", "version": 2}', "Upgrade ettap"),
        ('{"format": "ettap-report"}', "another kind"),
        ("import os", "not a whole ettap fix"),
        (
            '{"format": "ettap-fix", "version": 1, "verified": true, "lowering": 1, "methods": '
            '{"forward": {"graph": "", "partitioners": [], "change": {"of": []}}}}',
            "change.of",
        ),
    ],
)
def test_a_bad_fix_file_is_refused_before_the_command_runs(text, message):
    Path("fix.json").write_text(text)

    result = command("apply", "fix.json", "--", "python", "-c", "open('ran', 'w')")

    assert (result.exit_code, message in result.stderr, Path("ran").exists()) == (2, True, False)
