"""Real export commands, in child processes. Each costs an import of torch, so they are few."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ettap
from ettap._processes import cores
from ettap.recording.command import watched_run
from ettap.recording.exchange import WatchRequest
from tests.support.lowering import lower
from tests.support.nets import mlp
from tests.support.processes import left_behind, started, wait_until
from tests.support.reports import named
from tests.test_cli import command

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="It needs sh.")]

SCRIPT = """
import contextlib, os, sys
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from benchmarks.faults import Fault, planted
from tests.support import nets

torch.manual_seed(0)
model, inputs = {model}
{before}
exported = torch.export.export(model, inputs)
with {fault}, open(sys.argv[1] if sys.argv[1:] else "model.pte", "wb") as file:
    program = {flow}.to_executorch()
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
WRONG_AXIS = """torch.nn.Sequential(
    torch.nn.Conv2d(3, 4, 3), torch.nn.Softmax(-1), torch.nn.Conv2d(4, 2, 1)
).eval(), (torch.randn(1, 3, 8, 8),)"""
EXPORT = ("--", sys.executable, "export.py")
TOKEN = "madeup0123456789"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(model="nets.mlp()", flow=AT_ONCE, fault="contextlib.nullcontext()", before="", after=""):
    parts = {"model": model, "flow": flow, "fault": fault, "before": before, "after": after}
    Path("export.py").write_text(SCRIPT.format(**parts))


def advised(result, name):
    return shlex.split(f"{name} " + result.stdout.split(f"`ettap {name} ")[1].split("`")[0])


@pytest.mark.quick
@pytest.mark.core
def test_one_run_of_a_launched_script_answers_every_question(cache, monkeypatch):
    monkeypatch.setattr("ettap.recording.command._LONG_SILENCE", 0)
    holds = "model.settings = {'token': sys.argv[3], 'key': os.environ['KEY']}"
    script(fault="planted(Fault('last'))", before=holds, after="open('runs', 'a').write('x')")
    Path("run.sh").write_text(
        f'PYTHONPATH={Path(__file__).parents[2]} {sys.executable} export.py "$@"'
    )
    words = ["env", "KEY=another-secret", "sh", "run.sh", "model.pte", "--token", TOKEN]

    found = command("diagnose", "--json", "r.json", "--html", "r.html", "--", *words)
    Path("export.py").unlink()
    written = Path("model.pte").read_bytes()
    fixed = command(*advised(found, "fix"), "--save", "fix.json")

    assert (found.exit_code, fixed.exit_code) == (1, 0), found.output + fixed.output
    assert found.stderr.count("The export has ended. Lowering it again with taps") == 1
    assert named(ettap.Report.load("r.json")) == [("last", "backend")]
    assert (Path("runs").read_text(), Path("model.pte").read_bytes()) == ("x", written)
    (recording,) = cache.rglob("*.ettap")
    for file in (recording, *map(Path, ("r.json", "r.html", "fix.json"))):
        assert not any(each.encode() in file.read_bytes() for each in (TOKEN, "another-secret"))


def test_a_deep_model_is_tapped_in_a_fork_and_writes_the_same_bytes_as_alone():
    """Its fault is an entry of a registry, which only a copy of the process has."""
    swap = """
from executorch.backends.xnnpack.operators.node_visitor import _node_visitor_dict as visitors
visitors["aten.tanh.default"] = visitors["aten.sigmoid.default"]
visitors["aten.tanh.default"].target = "aten.tanh.default"
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
def noted(program, specs, own=XnnpackBackend.preprocess):
    with open(f"{sys.argv[1:]}.log", "a") as log:
        print(os.getpid(), file=log)
    return own(program, specs)
XnnpackBackend.preprocess = noted
"""
    layers = "[m for _ in range(26) for m in (torch.nn.Linear(4, 4), torch.nn.ReLU())]"
    model = f"torch.nn.Sequential(torch.nn.Tanh(), *{layers}).eval(), (torch.randn(2, 4),)"
    leave = "os.chdir('..'); os._exit(0)"
    script(model, flow=f"{AT_ONCE}.transform([])", before=swap, after=leave)

    alone = subprocess.Popen([sys.executable, "export.py", "alone.pte"])
    done = command("record", "-o", "m.ettap", "--", "export.py")
    report = ettap.diagnose("m.ettap")

    assert (done.exit_code, alone.wait()) == (0, 0), done.output
    is_overlapped = sys.platform == "linux" and cores() > 1
    assert len(set(Path("[].log").read_text().split())) == 1 + is_overlapped
    assert Path("alone.pte").read_bytes() == Path("model.pte").read_bytes()
    assert (named(report), report.fidelity, report.builds) == ([("0", "backend")], "bitwise", 0)


@pytest.mark.parametrize("flags", [[], ["-W", "error", "-X", "utf8", "-O"], ["-I"]])
def test_the_command_starts_as_it_would_alone(flags, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.customized = True")
    monkeypatch.setenv("PYTHONPATH", "site")
    facts = "sys.flags, sys.warnoptions, sys._xoptions, sys.path, hasattr(sys, 'customized')"
    heavy = "{'torch', 'executorch', 'pydantic', 'json'} & {*sys.modules}"
    code = f"import sys; f = open('seen', 'w'); f.write(repr([{facts}, {heavy}])); f.close()"
    subprocess.run([sys.executable, *flags, "-c", code], check=True)
    alone = Path("seen").read_text()

    done = command("record", "--", sys.executable, *flags, "-c", code)

    assert Path("seen").read_text() == alone
    assert (done.exit_code, "Nothing was lowered" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "words, message",
    [
        (["python", "-c", "print(1)"], "Nothing was lowered"),
        (["A=1", "sh", "-c", "exit 7"], "failed with exit code 7"),
        (["python", "missing.py"], "failed with exit code 2"),
        (["python export.py"], "without quotes"),
        (["pytest", "--version"], "Nothing was lowered"),
        ([], "Give either a model or a command"),
    ],
)
def test_a_command_that_gives_no_lowering_exits_with_2(words, message):
    result = command("diagnose", "--", *words)

    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_record_exits_as_its_command_and_replaces_no_other_file():
    Path("mine").write_text("mine")

    assert command("record", "--", "sh", "-c", "exit 7").exit_code == 7
    assert "pass --force" in command("record", "-o", "mine", "--", "touch", "ran").stderr
    assert sorted(os.listdir()) == ["mine"]


def test_a_model_after_the_dashes_is_still_a_model():
    torch.export.save(torch.export.export(*mlp()), "-m.pt2")

    assert command("diagnose", "--no-check-fidelity", "--", "-m.pt2").exit_code == 0


def test_a_crash_in_native_code_is_diagnosed():
    script(
        before="""
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
own = XnnpackBackend.preprocess
def preprocess(program, specs):
    return os.abort() if "aten.tanh" in str(program.graph) else own(program, specs)
XnnpackBackend.preprocess = preprocess
"""
    )

    done = command("diagnose", "--no-cache", *EXPORT)

    assert done.stdout.startswith("FAULTY: act makes lowering to XNNPACK fail"), done.output
    assert ("SIGABRT" in done.stdout, advised(done, "fix")[-3:]) == (True, list(EXPORT))


def test_a_failure_after_lowering_counts_only_if_a_fault_explains_it(cache):
    script(fault="planted(Fault('last'))", after=CHECK)
    own_check = command("diagnose", "--no-cache", *EXPORT)
    script(after=CHECK + "raise OSError('disk full')")
    other = command("diagnose", "--no-cache", *EXPORT)

    assert (own_check.exit_code, other.exit_code, cache.exists()) == (1, 2, False)


def test_the_shipped_file_is_judged_as_it_was_before_the_command():
    torch.manual_seed(1)
    Path("model.pte").write_bytes(lower(*mlp()).buffer)
    script()

    done = command("diagnose", "--shipped", "model.pte", *EXPORT)

    assert (done.exit_code, "the shipped file was made otherwise" in done.stdout) == (1, True)


def test_other_questions_leave_the_commands_files_as_they_were():
    files = {"model.pte": "mended", "out/copy.pte": "copy", "notes.txt": "notes", "x.pt": "inputs"}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    script(after="open('notes.txt', 'w'); torch.save(inputs, 'x.pt'); open('new.txt', 'w')")
    line = f"{sys.executable} export.py && cp model.pte out/copy.pte"

    done = command("lower", "--pte", "t.pte", "--etrecord", "t.etrecord", "--", "sh", "-c", line)

    assert done.exit_code == 0, done.output
    assert {name: Path(name).read_text() for name in files} == files
    assert all(Path(name).exists() for name in ("new.txt", "t.pte", "t.etrecord"))


def test_only_what_the_command_destroys_is_backed_up():
    for name in ("removed/file", "beside a temporary file"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("old")
    code = (
        "import shutil, tempfile; shutil.rmtree('removed'); tempfile.TemporaryFile(dir='.');"
        "tempfile.NamedTemporaryFile(dir='.')"
    )

    with watched_run([sys.executable, "-c", code], WatchRequest(), puts_files_back=True):
        Path("beside a temporary file").write_text("by another program")

    assert Path("removed/file").read_text() == "old"
    assert Path("beside a temporary file").read_text() == "by another program"


def test_they_are_put_back_even_if_ettap_is_killed(tmp_path):
    Path("model.pte").write_text("mended")
    line = ": > model.pte; touch begun; sleep 99"
    process = started([sys.executable, "-m", "ettap", "repro", "--", "sh", "-c", line], tmp_path)
    assert wait_until(Path("begun").exists)

    process.kill()
    process.communicate()

    assert wait_until(lambda: not left_behind(tmp_path), 30)
    assert Path("model.pte").read_text() == "mended"


def test_two_processes_are_one_recording_and_the_second_is_mended_alone():
    script(WRONG_AXIS, IN_STEPS)
    Path("Makefile").write_text(f"%.pte:\n\t{sys.executable} export.py $@\n")
    make = ["--", "make", "-B", "first.pte", "second.pte"]

    assert command("record", "-o", "m.ettap", *make).exit_code == 0
    unmended, listed = Path("first.pte").read_bytes(), command("fix", "m.ettap")
    fixed = command("fix", "m.ettap", "--lowering", 2, "--save", "fix.json", "--out", "out.pte")
    applied = command("apply", "fix.json", *make)

    assert (listed.exit_code, "2 lowering(s)" in listed.stderr) == (2, True)
    assert (fixed.exit_code, "Mended forward." in applied.stderr) == (0, True), applied.output
    assert Path("first.pte").read_bytes() == unmended
    assert Path("second.pte").read_bytes() == Path("out.pte").read_bytes() != unmended


@pytest.fixture(scope="module")
def saved_fix(tmp_path_factory):
    torch.manual_seed(0)
    with ettap.capture() as captured:
        lower(*eval(WRONG_AXIS))
    ettap.fix(captured).save(path := tmp_path_factory.mktemp("fix") / "fix.json")
    return path.read_text()


@pytest.mark.parametrize(
    "other, edit, code, message",
    [
        ({"after": "sys.exit(7)"}, "1", 7, ""),
        ({"before": "model[0].weight.data.mul_(2)"}, "1", 0, "NOT VERIFIED"),
        ({}, "2", 0, "NOT VERIFIED"),
        ({"before": "model.append(torch.nn.ReLU())"}, "1", 2, "has changed"),
        (
            {"before": "XnnpackPartitioner = type('Other', (XnnpackPartitioner,), {})"},
            "1",
            2,
            "is for",
        ),
    ],
    ids=["its exit code", "other weights", "an edited fix", "another graph", "another partitioner"],
)
def test_apply_vouches_only_for_the_verified_program(other, edit, code, message, saved_fix):
    script(WRONG_AXIS, **other)
    assert json.loads(saved_fix)["methods"]["forward"]["change"] == {"off": [{"module": "1"}]}
    Path("fix.json").write_text(saved_fix.replace('"module": "1"', f'"module": "{edit}"'))
    Path("model.pte").write_text("old")

    result = command("apply", "fix.json", *EXPORT)

    assert (result.exit_code, message in result.stderr) == (code, True), result.output
    assert "Mended" not in result.stderr
    assert (Path("model.pte").read_bytes() == b"old") == (code == 2)


def test_apply_refuses_a_command_that_lowers_nothing(saved_fix):
    Path("fix.json").write_text(saved_fix)

    result = command("apply", "fix.json", "--", "true")

    assert (result.exit_code, "made no such program" in result.stderr) == (2, True)


def test_a_lowering_that_raises_is_recorded_searched_and_mended():
    script("__import__('tests.support.wrong_cases', fromlist='x').fails_to_lower()")

    recorded = command("record", "-o", "m.ettap", *EXPORT)
    asked = [command(*w, "m.ettap") for w in (["ablate"], ["repro"], ["fix", "--save", "f"])]
    applied = command("apply", "f", *EXPORT)

    assert [each.exit_code for each in (recorded, *asked, applied)] == [1, 1, 0, 0, 0]
    assert "Mended forward." in applied.stderr


def test_an_operator_that_the_script_defines_travels_with_the_recording():
    define = """
from executorch.exir import EdgeCompileConfig
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
library = torch.library.Library("of_a_script", "DEF")
library.define("twice(Tensor x) -> Tensor")
torch.library.impl(library, "twice", "CompositeExplicitAutograd")(lambda x: x + x)
model.add_module("own", nets.Function(lambda self, x: torch.ops.of_a_script.twice(x)))
class Thrice(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        is_own = "twice" in str(op)
        op, args = (ops.edge.aten.mul.Scalar, (*args, 3.0)) if is_own else (op, args)
        return super().call_operator(op, args, kwargs, meta)
"""
    flow = "to_edge_transform_and_lower(exported, [Thrice()], [XnnpackPartitioner()])"
    script(flow=flow, before=define)

    done = command("diagnose", "--json", "r.json", *EXPORT)

    assert named(ettap.Report.load("r.json")) == [("own", "pass")], done.output


def test_the_packages_that_define_its_operators_are_imported_again(tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "by_decorator.py").write_text("""
import torch
@torch.library.custom_op("of_a_package::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x + x
twice.register_fake(torch.empty_like)
""")
    (installed / "by_library.py").write_text("""
import torch
library = torch.library.Library("of_another", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x + x, "CompositeExplicitAutograd")
""")
    use = """
import by_decorator, by_library
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
both = lambda self, x: torch.ops.of_another.twice(torch.ops.of_a_package.twice(x))
model.add_module("own", nets.Function(both))
class Twice(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        op, args = (ops.edge.aten.mul.Scalar, (*args, 2.0)) if "twice" in str(op) else (op, args)
        return super().call_operator(op, args, kwargs, meta)
"""
    flow = "to_edge_transform_and_lower(exported, [Twice()], [XnnpackPartitioner()])"
    script(flow=flow, before=use)
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)

    done = command("diagnose", "--json", "r.json", *EXPORT)

    report = ettap.Report.load("r.json")
    assert report.verdict == "healthy" and "cannot be read" not in done.output, done.output


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"format": "ettap-fix", "version": 99}', "Upgrade ettap"),
        ('{"format": "ettap-report"}', "is a report, and no fix. `ettap show fix.json`"),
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
