"""A recording's file: the same answers as its capture, on this account and on another."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import _limits
from ettap.recording import file, storing
from ettap.recording.secrets import hidden_in, secrets_in
from ettap.workers import serializer
from tests.support import wrong_cases
from tests.support.lowering import lower, quantized
from tests.support.nets import Function, decode_loop, mlp, net, transformer_block
from tests.support.reports import but_for_builds, named
from tests.test_cli import command

pytestmark = [pytest.mark.core, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Call it to become another account."""
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))


def saved(export, path="m.ettap"):
    with ettap.capture() as captured:
        export()
    captured.save(path)
    return captured


@dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.recording.Pair")


def with_state():
    model, calls, shapes = decode_loop()
    return model, calls, {"dynamic_shapes": shapes}


def with_a_branch_and_a_class():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.erf, torch.atan, (self.layer(x),))
        return Pair(y - 1, y + 1)

    return Function(forward, layer=nn.Linear(4, 4)), [(torch.randn(2, 4),)], {}


def plain(make, **options):
    def case():
        model, inputs = make()
        return model, [inputs], options

    return case


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(plain(wrong_cases.wrong_axis), marks=pytest.mark.quick),
        plain(transformer_block),
        plain(mlp, backend_config=ExecutorchBackendConfig(external_constants=True)),
        with_state,
        with_a_branch_and_a_class,
    ],
    ids=["a fault", "attention", "a .ptd", "state", "a branch"],
)
def test_a_module_a_capture_and_a_recording_give_one_report(case, elsewhere):
    model, calls, options = case()

    @torch.no_grad()  # As ettap exports a module. With gradients, the program's size may differ.
    def export():
        exported = torch.export.export(
            model, calls[0], dynamic_shapes=options.get("dynamic_shapes")
        )
        edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        edge.to_executorch(options.get("backend_config"))

    captured = saved(export)
    reports = [ettap.diagnose(model, calls, **options)]
    reports += [ettap.diagnose(each, calls) for each in (captured, "m.ettap")]
    elsewhere()
    own, foreign = reports[-1], ettap.diagnose(Path("m.ettap"), calls)

    assert len(set(map(but_for_builds, reports))) == 1
    assert (own.builds, foreign.builds) == (0, 0)
    assert (foreign.verdict, named(foreign)) == (own.verdict, named(own))
    assert [(r.module, r.local) for r in foreign.rows] == [(r.module, r.local) for r in own.rows]
    assert "--trust" in foreign.notes[-1]


def test_state_that_has_a_gradient_is_lowered_again():
    model, calls, shapes = decode_loop()
    model.requires_grad_(True)
    exported = torch.export.export(model, calls[0], dynamic_shapes=shapes, strict=True)
    edge = partial(to_edge_transform_and_lower, exported, partitioner=[XnnpackPartitioner()])
    saved(lambda: edge().to_executorch())

    report = ettap.diagnose("m.ettap", calls, taps=ettap.taps.modules("head"))

    assert report.builds and report.verdict == "healthy", report


def test_loading_leaves_no_namesake_of_a_live_class():
    class Base:
        pass

    class Own(Base):
        pass

    table = serializer.TensorTable()

    assert table.loads(serializer.as_tensor(table.dumps(Own))) is Own
    assert Base.__subclasses__() == [Own]


def test_a_quantized_model_keeps_its_float_reference(elsewhere):
    model, inputs = net()
    with planted(Fault("head", "weight", 0.3)):
        captured = saved(lambda: lower(quantized(model, inputs), inputs))
    new = (torch.randn_like(inputs[0]),)

    reports = [ettap.diagnose(each, new) for each in (captured, "m.ettap")]
    elsewhere()
    foreign = ettap.diagnose("m.ettap", new)

    assert but_for_builds(reports[0]) == but_for_builds(reports[1])
    assert named(foreign) == named(reports[0]) == [("head", "backend")]
    assert foreign.loss == reports[0].loss


def test_a_mix_of_precisions_is_searched_from_a_recording():
    model, inputs = mlp()
    model.first.weight.data[0] *= 300
    model.last.weight.data[:, 0] = 0
    saved(lambda: lower(quantized(model, inputs), inputs))

    fix = ettap.fix("m.ettap", metric=ettap.metrics.sqnr, min_score=30)

    assert fix.verified and fix.before.verdict == "faulty", fix


class Noisy:
    """Leaves a file behind wherever it is unpickled."""

    def __deepcopy__(self, memo):
        return self

    def __reduce_ex__(self, protocol):
        return exec, ("open('it ran', 'w')",)


def test_code_runs_only_for_its_maker_or_with_trust(elsewhere):
    model, inputs = wrong_cases.wrong_axis()
    model.note = Noisy()
    saved(lambda: lower(model, inputs))
    elsewhere()

    assert named(ettap.diagnose("m.ettap")) == [("bad", "backend")]
    assert command("lower", "m.ettap", "--pte", "t.pte", "--etrecord", "t.etrecord").exit_code == 0
    for ask in (
        ettap.fix,
        ettap.ablate,
        lambda m: ettap.diagnose(m, taps=ettap.taps.modules("bad")),
    ):
        with pytest.raises(ettap.EttapError, match="--trust"):
            ask("m.ettap")
    assert not Path("it ran").exists()
    assert command("fix", "m.ettap", "--trust").exit_code == 0
    assert Path("it ran").exists()


def test_code_that_was_changed_in_the_file_is_not_this_accounts():
    saved(lambda: lower(*mlp()))
    content = serializer.read(Path("m.ettap"))
    content["lowerings"][0]["code"]["imports"] = serializer.as_tensor(
        serializer.TensorTable().dumps(Noisy())
    )
    serializer.write(content, Path("changed.ettap"))

    assert "Another account" in ettap.diagnose("changed.ettap").notes[-1]
    assert not Path("it ran").exists()


def test_with_other_versions_its_data_is_used(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storing, "versions", lambda: {"torch": "1.0"})
        saved(lambda: lower(*mlp()))

    report = ettap.diagnose("m.ettap")

    assert (report.verdict, "needs torch 1.0" in report.notes[-1]) == ("healthy", True)


def test_an_export_that_differs_from_its_module_shows_without_the_module(elsewhere):
    def forward(self, x):
        self.count = getattr(self, "count", 0) + 1
        return self.layer(x) * self.count

    saved(lambda: lower(Function(forward, layer=nn.Linear(4, 4)), (torch.randn(2, 4),)))
    elsewhere()

    assert named(ettap.diagnose("m.ettap")) == [("", "export")]


def test_a_crash_is_not_judged_without_the_builds_that_would_tell_whose_it_is(elsewhere):
    saved(lambda: lower(*wrong_cases.fails_to_execute()))
    assert named(ettap.diagnose("m.ettap")) == [("bad", "backend")]
    elsewhere()

    report = ettap.diagnose("m.ettap")

    assert (report.verdict, "Further builds would tell" in report.doubts[0]) == (
        "inconclusive",
        True,
    )


def test_locks_and_open_files_travel_and_what_cannot_is_named():
    model, inputs = wrong_cases.wrong_axis()
    partitioner = XnnpackPartitioner()
    with open("log", "w") as partitioner.log:
        partitioner.lock = threading.Lock()
        saved(lambda: lower(model, inputs, [partitioner]))
    partitioner.steps = (each for each in "ab")
    saved(lambda: lower(model, inputs, [partitioner]), "bare.ettap")

    assert ettap.fix("m.ettap").verified
    assert named(ettap.diagnose("bare.ettap")) == [("bad", "backend")]
    with pytest.raises(ettap.EttapError, match=r"steps could not be pickled.*generator"):
        ettap.fix("bare.ettap")


def test_opening_it_leaves_the_users_classes_alone():
    model, inputs = mlp(own=Function(lambda self, x: x.neg()))
    saved(lambda: lower(model, inputs))
    before = dict(vars(Function))

    ettap.diagnose("m.ettap")

    assert dict(vars(Function)) == before


def test_the_weights_are_stored_once_beside_the_two_programs():
    layer = nn.Linear(512, 512).eval()
    saved(lambda: lower(layer, (torch.randn(1, 512),)))

    assert 3 < Path("m.ettap").stat().st_size / layer.weight.nbytes < 3.3


def test_two_recordings_are_compared():
    model, inputs = mlp()
    saved(lambda: lower(model, inputs), "old")
    with planted(Fault("last")):
        saved(lambda: lower(model, inputs), "new")

    assert [change.module for change in ettap.diff("old", "new").worse] == ["last"]


def test_a_bad_file_gets_a_clear_error(monkeypatch):
    model, inputs = mlp()
    saved(lambda: lower(model, inputs))
    whole, bias = Path("m.ettap").read_bytes(), model.first.bias.detach().numpy().tobytes()
    serializer.write({**serializer.read(Path("m.ettap")), "version": 99}, Path("newer"))
    torch.export.save(torch.export.export(model, inputs), "model.pt2")

    for data, said in [
        (whole[: len(whole) // 2], "damaged or cut short"),
        (whole.replace(bias, bytes(len(bias))), "checksum is wrong"),
        (b"", "no ettap recording"),
        (Path("model.pt2").read_bytes(), "is an exported model (.pt2), and no recording"),
        (Path("newer").read_bytes(), "Upgrade ettap"),
    ]:
        Path("bad.ettap").write_bytes(data)
        result = command("diagnose", "bad.ettap")
        assert (result.exit_code, said in result.stderr) == (2, True), result.output
    monkeypatch.setattr(file, "RECORDING", replace(_limits.RECORDING, most=len(whole) - 1))
    assert "the limit is" in command("diagnose", "m.ettap").stderr
    assert "does not exist" in command("diagnose", "missing.ettap").stderr


@pytest.mark.quick
@given(st.from_regex(r"[A-Za-z0-9]{4}[0-9][a-z]{4,20}", fullmatch=True), st.integers(0, 3))
def test_a_secret_is_hidden_however_it_is_given(secret, way):
    words, variables = [
        (["--hf-token", secret], {}),
        ([f"--api_key={secret}"], {}),
        ([f"https://me:{secret}@example.invalid/m"], {}),
        ([], {"MY_PASSWORD": secret}),
    ][way]
    settings = ["--activation", "leaky_relu", "--tokenizer", "bert-base", "--max-tokens", "100000"]

    found = secrets_in([*settings, *words], variables)

    assert secret not in hidden_in(f"https://me:{secret}@example.invalid", found)
    assert hidden_in(" ".join(settings), found) == " ".join(settings)
