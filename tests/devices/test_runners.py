"""Runs through ettap's C++ runner, the stock ones, and the user's own command."""

import shlex

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap.cli import app
from tests.support.lowering import lower, lower_tapped, same_bits, tapping
from tests.support.nets import Function, decode_loop, mlp
from tests.support.reports import named
from tests.support.runners import FLAGS, misbehaving, script, template

pytestmark = pytest.mark.slow

KINDS = ["own", "executor_runner", "qnn_executor_runner", "template", "server"]


@pytest.fixture(params=KINDS)
def runner(request, runners):
    templates = {"template": template(runners), "server": template(runners) + " --server_mode"}
    return (runners | templates)[request.param]


def two_methods():
    (encoder, x), (decoder, y) = mlp(), mlp(gate=nn.Linear(16, 16))
    programs = {
        "encode": torch.export.export(encoder, x),
        "decode": torch.export.export(decoder, y),
    }
    return programs, {"encode": x, "decode": y}, {}


def below_its_bound():
    model, _ = mlp()
    return model, (torch.randn(3, 8),), {"dynamic_shapes": ({0: torch.export.Dim("n", max=9)},)}


def with_a_cache():
    model, calls, shapes = decode_loop()
    return model, calls, {"dynamic_shapes": shapes}


@pytest.mark.parametrize(
    ("make", "module", "method"),
    [
        pytest.param(with_a_cache, "value", "forward", marks=pytest.mark.core),
        (two_methods, "gate", "decode"),
        (below_its_bound, "last", "forward"),
    ],
)
def test_healthy_and_then_a_fault_named(own, make, module, method):
    model, inputs, options = make()

    healthy = ettap.diagnose(model, inputs, runner=own, **options)
    with planted(Fault(module)):
        faulty = ettap.diagnose(model, inputs, runner=own, check_fidelity=False, **options)

    assert (healthy.verdict, healthy.fidelity) == ("healthy", "bitwise")
    assert (named(faulty), faulty.culprits[0].method) == ([(module, "backend")], method)


def everything(result):
    return [*result, *result.taps.values(), *result.state.values(), *result.written.values()]


@pytest.fixture(scope="module")
def decoder():
    model, calls, shapes = decode_loop()
    return lower_tapped(model, calls[0], dynamic_shapes=shapes)


@given(
    steps=st.sampled_from([(3,), (1, 1, 1), (2, 2), (4, 1, 1), (1, 5)]), kind=st.sampled_from(KINDS)
)
def test_every_runner_gives_the_hosts_bits_for_any_loop(decoder, runners, steps, kind):
    _, calls, _ = decode_loop(steps)
    extra = {"template": template(runners), "server": template(runners) + " --server_mode"}

    there = ettap.run(decoder, calls, runner=(runners | extra)[kind], taps_as_outputs=True)

    here = ettap.run(decoder, calls, taps_as_outputs=True)
    assert all(same_bits(everything(a), everything(b)) for a, b in zip(there, here, strict=True))


@pytest.mark.parametrize("steps", [(2, 2, 2), (3, 1)])
def test_a_cache_carries_over(decoder, runner, steps):
    _, calls, _ = decode_loop(steps)

    results = ettap.run(decoder, calls, runner=runner, taps_as_outputs=True)

    assert results[-1].written["keys"].any(1).tolist() == [at < sum(steps) for at in range(8)]
    assert same_bits(results[-1], ettap.run(decoder, calls)[-1])


def test_no_runner_can_take_another_method(runner):
    """The stock ones take the first unless told, and here the sizes would not give that away."""
    programs, inputs, _ = two_methods()
    program = to_edge_transform_and_lower(programs, partitioner=[tapping()]).to_executorch()

    (result,) = ettap.run(program.buffer, inputs["encode"], method="encode", runner=runner)

    torch.testing.assert_close(result, programs["encode"].module()(*inputs["encode"]))


def test_numbers_go_in_and_branches_are_taken(runner):
    def forward(self, x, times):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * times,)), 7

    model, x = Function(forward), torch.rand(2, 3)
    program, calls = lower_tapped(model, (x, 3)), [(x, 3), (-x, 3)]

    results = ettap.run(program.buffer, calls, runner=runner)

    torch.testing.assert_close(list(map(tuple, results)), [model(*call) for call in calls])


def test_a_shape_that_depends_on_data_comes_back(own):
    model, x = Function(lambda self, x: (x > 0).nonzero()), torch.tensor([1.0, -1, 2])

    assert ettap.run(lower(model, (x,), []).buffer, (x,), runner=own)[0].tolist() == [[0], [2]]


@pytest.fixture(scope="module")
def apart():
    """Its weights are in two .ptd files, and its inputs and outputs in the caller's memory."""
    model, inputs = mlp(norm=nn.LayerNorm(16))
    config = ExecutorchBackendConfig(
        external_constants=lambda node: "norm" if "norm" in node.name else "rest",
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False),
    )
    edge = to_edge_transform_and_lower(torch.export.export(model, inputs))
    return edge.to_executorch(config), inputs, model(*inputs)


@pytest.mark.parametrize("kind", [None, "own"])
def test_weights_in_several_files(apart, runners, kind, tmp_path):
    program, inputs, expected = apart
    program.write_tensor_data_to_file(tmp_path)
    files = sorted(tmp_path.glob("*.ptd"))

    made_here = ettap.run(program, inputs, runner=runners.get(kind))
    stored = ettap.run(program.buffer, inputs, data=files, runner=runners.get(kind))

    assert len(files) == 2
    torch.testing.assert_close([*made_here, *stored], [expected, expected])


def test_a_runner_that_is_not_given_the_weights(apart, runners):
    program, inputs, _ = apart

    with pytest.raises(ettap.EttapError, match=r"Add --data_path \{data\}"):
        ettap.run(program, inputs, runner=template(runners))
    with pytest.raises(ettap.EttapError, match=r"takes no \.ptd"):
        ettap.run(program, inputs, runner=runners["qnn_executor_runner"])


def test_an_etdump_and_outputs_give_the_hosts_report(faulty, runners, tmp_path, monkeypatch):
    program, inputs, record = faulty
    # Nothing in a path may be read by a shell.
    (scratch := tmp_path / "a b; $(touch hacked) 'c").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    files = {"etdump": tmp_path / "m.etdp", "debug_buffer": tmp_path / "m.bin"}

    ettap.run(program, inputs, runner=runners["own"], **files)
    server = template(runners) + " --server_mode"
    ettap.run(program.buffer, etrecord=record, runner=server, save_outputs=tmp_path / "run")

    on_host = ettap.analyze(record, outputs=ettap.run(program, inputs, taps_as_outputs=True))
    assert named(on_host) == [("first", "backend")]
    assert ettap.analyze(record, **files) == on_host
    assert ettap.analyze(record, outputs=tmp_path / "run") == on_host


@pytest.mark.parametrize(
    ("forward", "what"),
    [(lambda self, x: (x + 1, None), "None"), (lambda self, x: x.to(torch.cfloat), "complex64")],
)
def test_what_an_etdump_cannot_hold_is_refused(forward, what, tmp_path):
    program, files = (
        lower(Function(forward), (x := torch.ones(2),), []),
        (tmp_path / n for n in "ab"),
    )

    with pytest.raises(ettap.EttapError, match=f"cannot hold this program's {what}"):
        ettap.run(program, (x,), etdump=next(files), debug_buffer=next(files))


def test_a_template_writes_an_etdump(faulty, own, tmp_path):
    program, inputs, record = faulty
    files = {"etdump": tmp_path / "m.etdp", "debug_buffer": tmp_path / "m.bin"}
    line = 'echo "ettap-calls 1 call tensor $1 2 4 8" > "$2"; shift 2; "$@"'
    words = ["sh", "-c", line, "sh", "{inputs}", "{folder}/calls", own, "--calls", "{folder}/calls"]
    words += ["--model_path", "{pte}", "--method_name", "{method}", "--output_folder", "{folder}"]
    words += ["--etdump_path", "{etdump}", "--debug_output_path", "{debug_buffer}"]

    ettap.run(
        program, inputs, runner=[*words, "--debug_buffer_size", "{debug_buffer_size}"], **files
    )

    assert named(ettap.analyze(record, **files)) == [("first", "backend")]
    with pytest.raises(ettap.EttapError, match=r"(?i)debug buffer"):
        ettap.run(program, inputs, runner=[*words, "--debug_buffer_size", "64"], **files)


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        ("fail", r"(?s)exit code 1.*no route to host"),
        ("hang", "did not finish within 1 s"),
        ("silent", r"without writing output-0\.bin"),
        ("short", r"output-0\.bin has 60 bytes, but .* takes 64"),
        ("true {pte}", r"needs a runner with \{output\}"),
        ("false" + FLAGS + " --server_mode", "exit code 1"),
        ("true {pte} {model}", r"unknown field \{model\}"),
        ("no-such-runner {pte}", "not found"),
        ("./executor_runner", "not found"),
        ("adb 'shell {pte}", "no command"),
        ("true", r"none of ettap_runner.* needs \{pte\}"),
    ],
)
def test_a_runner_that_goes_wrong_gets_a_clear_error(faulty, runners, runner, message):
    program, inputs, _ = faulty
    is_real = runner in ("fail", "hang", "silent", "short")
    command = misbehaving(runner, runners) if is_real else runner

    with pytest.raises(ettap.EttapError, match=message):
        ettap.run(program, inputs, runner=command, timeout=1 if runner == "hang" else None)


@pytest.mark.parametrize("says", ["Backend XnnpackBackend is not registered.", ""])
def test_no_layer_is_blamed_for_a_runner_without_the_backend(runners, says):
    """A release build does not say why it fails."""
    line = f'grep -q XnnpackBackend "$3" && echo {says} && exit 1; "$@"'
    runner = f"sh -c {shlex.quote(line)} sh {template(runners)}"

    with pytest.raises(ettap.EttapError, match=r"Build it with that backend|has XNNPACK"):
        ettap.diagnose(*mlp(), runner=runner)


def test_a_stored_run_that_is_cut_short_or_foreign_is_refused(faulty, tmp_path):
    program, inputs, record = faulty
    ettap.run(lower_tapped(*mlp(gate=torch.nn.ReLU())), inputs, save_outputs=tmp_path / "foreign")
    ettap.run(program, inputs, save_outputs=tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-9])

    with pytest.raises(ettap.EttapError, match="another program"):
        ettap.analyze(record, outputs=tmp_path / "foreign")
    with pytest.raises(ettap.EttapError, match="cannot be read as a run"):
        ettap.analyze(record, outputs=tmp_path / "cut")
    with pytest.raises(ettap.EttapError, match=r"holds 2 runs \(cut, foreign\)"):
        ettap.analyze(record, outputs=tmp_path)


def command(text, *more):
    return CliRunner().invoke(app, [*text.split(), *map(str, more)])


def test_the_commands_for_two_machines(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(*mlp()), "m.pt2")

    with planted(Fault("last")):
        assert command("lower m.pt2 --pte m.pte --etrecord m.etrecord").exit_code == 0
    assert command("run m.pte --etrecord m.etrecord --outputs run --runner", own).exit_code == 0
    result = command("analyze m.etrecord --outputs run")

    assert (result.exit_code, result.stdout.split()[:2]) == (1, ["FAULTY:", "last"])
    assert "--force" in command("lower m.pt2 --pte m.pte --etrecord other").stderr


def test_building_names_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")

    assert "set CXX" in command("build-runner -o", tmp_path / "runner").stderr
    assert command("build-runner --sources", tmp_path / "phone").exit_code == 0
    written = sorted(path.name for path in tmp_path.rglob("*"))
    assert written == ["CMakeLists.txt", "ettap_runner.cpp", "phone"]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "does not exist"), (b"x", "does not load")]
)
def test_a_runtime_library_that_cannot_be_loaded(faulty, content, message, tmp_path, monkeypatch):
    if content:
        (tmp_path / "backend.so").write_bytes(content)
    monkeypatch.setenv("ETTAP_RUNTIME_LIBRARIES", str(tmp_path / "backend.so"))

    with pytest.raises(ettap.EttapError, match=message):
        ettap.run(*faulty[:2])


def long_sum(signed):
    layer, x = nn.Linear(4096, 64, bias=False), torch.randn(4, 4096)
    if not signed:
        layer.weight.data.abs_()
    return nn.Sequential(layer).half().eval(), ((x if signed else x.abs()).half(),)


ARM = script("fp16_runner.py") + " {pte} {inputs} {output}"


@pytest.mark.parametrize("signed", [True, False])
def test_a_long_sum_in_fp16_is_no_fault_of_the_backend(signed):
    report = ettap.diagnose(*long_sum(signed), runner=ARM, check_fidelity=False, repeat=1)

    assert report.rows[0].local_sqnr < 50
    assert named(report) == ([] if signed else [("0", "precision")])
    assert (report.verdict == "healthy") == signed


def test_a_target_that_sums_in_fp32_is_held_to_that(own, tmp_path):
    if torch.cpu.get_capabilities().get("avx512_fp16", True):
        pytest.skip("This processor may sum in fp16.")
    model, inputs = long_sum(signed=True)
    with planted(Fault("0", size=0.008)):
        program = lower_tapped(model, inputs)
    with pytest.warns(ettap.EttapWarning, match="fp16"):
        ettap.save_etrecord(program, tmp_path / "record", inputs)

    ettap.run(program, inputs, runner=own, save_outputs=tmp_path / "run")

    report = ettap.analyze(tmp_path / "record", outputs=tmp_path / "run")
    assert named(report) == [("0", "backend")]
