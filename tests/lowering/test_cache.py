import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass

import ettap
from ettap import demo
from tests.support import wrong_cases
from tests.support.lowering import lower
from tests.support.nets import Function, decode_loop, mlp, net, transformer_block
from tests.support.reports import but_for_builds

pytestmark = pytest.mark.slow


def other(inputs):
    return tuple(torch.randn_like(x) for x in inputs)


@pytest.mark.core
def test_new_inputs_cost_no_tapped_build_and_give_the_report_of_a_fresh_one():
    model, inputs = demo.build()
    first, new = ettap.diagnose(model, inputs), other(inputs)

    second, fresh = ettap.diagnose(model, new), ettap.diagnose(model, new, cache=False)

    assert (first.builds, second.builds, fresh.builds) == (2, 1, 2)
    assert [culprit.module for culprit in second.culprits] == ["attention.weigh"]
    assert but_for_builds(second) == but_for_builds(fresh) != but_for_builds(first)


@dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")


def with_state_and_dynamic_shapes():
    model, calls, shapes = decode_loop()
    return model, calls, {"dynamic_shapes": shapes}


def with_a_branch_and_a_class_of_outputs():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.erf, torch.atan, (self.layer(x),))
        return Pair(y - 1, y + 1)

    return Function(forward, layer=torch.nn.Linear(4, 4)), (torch.randn(2, 4),), {}


@pytest.mark.parametrize(
    "case",
    [
        with_state_and_dynamic_shapes,
        with_a_branch_and_a_class_of_outputs,
        lambda: (*net(), {"quantize": "int8"}),
        lambda: (*transformer_block(), {"quantize": "8da4w"}),
        lambda: (*mlp(views=Function(lambda self, x: x.erf().view(8, 8).erf().view(4, 16))), {}),
        lambda: (*mlp(), {"taps": ettap.taps.modules("first")}),
        lambda: (*net(), {"tap_budget": 2000}),
    ],
    ids=["state", "branch", "int8", "8da4w", "views", "selector", "notices"],
)
def test_a_kept_build_gives_the_same_report(case):
    model, inputs, options = case()

    first, second = (ettap.diagnose(model, inputs, **options) for _ in range(2))

    assert (first.builds > 1, second.builds) == (True, 1)
    assert but_for_builds(second) == but_for_builds(first)


@pytest.mark.backends
def test_nothing_is_kept_for_a_module_whose_program_has_a_random_identifier(cache):
    """Its bytes are all that would show a change in the converter, and they never recur."""
    report = ettap.diagnose(*mlp(), backend="coreml")

    assert (report.verdict, list(cache.rglob("*.zip"))) == ("healthy", [])


@pytest.mark.usefixtures("overlapped")
@pytest.mark.parametrize("case", [wrong_cases.wrong_axis, wrong_cases.lost_activation])
def test_a_real_fault_is_named_alike_from_a_warm_cache(case):
    wrong_cases.skip_unless_wrong(*(given := case()))

    cold, warm = ettap.diagnose(*given), ettap.diagnose(*given)

    assert (cold.verdict, warm.builds) == ("faulty", 1)
    assert but_for_builds(warm) == but_for_builds(cold)


def test_fix_from_a_recording_keeps_its_builds(tmp_path):
    model, inputs = demo.build()
    with ettap.capture() as captured:
        lower(model, inputs)
    captured.save(path := tmp_path / "m.ettap")

    first, second = ettap.fix(path), ettap.fix(path)

    assert (first.before.builds, first.after.builds, second.after.builds) == (0, 2, 0)
    assert second.verified and second.program.buffer == first.program.buffer
    torch.testing.assert_close(ettap.run(second.program, inputs)[0], model(*inputs))


def test_a_captured_export_is_tapped_once_for_each_graph_that_its_passes_leave():
    def diagnosed(operator):
        class Swap(ExportPass):
            def call_operator(self, op, *rest):
                return super().call_operator(operator if op == aten.tanh.default else op, *rest)

        with ettap.capture() as seen:
            exported, partitioners = torch.export.export(model, inputs), [XnnpackPartitioner()]
            to_edge_transform_and_lower(exported, [Swap()], partitioners).to_executorch()
        report = ettap.diagnose(seen, other(inputs))
        return report.verdict, report.builds

    (model, inputs), aten = mlp(), ops.edge.aten

    found = [diagnosed(op) for op in (aten.tanh.default, aten.tanh.default, aten.sigmoid.default)]

    assert found == [("healthy", 1), ("healthy", 0), ("faulty", 1)]


def test_another_process_uses_the_builds(tmp_path):
    model, inputs = demo.build()
    torch.export.save(torch.export.export(model, inputs), tmp_path / "m.pt2")
    torch.save(other(inputs), tmp_path / "x.pt")

    def builds(*flags):
        words = [sys.executable, "-m", "ettap", "diagnose", "m.pt2", "--json", "r.json", "--force"]
        done = subprocess.run([*words, *flags], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        return ettap.Report.load(tmp_path / "r.json").builds

    assert [builds(), builds("--inputs", "x.pt")] == [2, 1]


def builds_of(model, inputs, **options):
    """One is the model's own program. A second is the tapped one, which the cache would spare."""
    report = ettap.diagnose(model, inputs, repeat=1, **options)
    assert report.verdict == "healthy"
    return report.builds


def test_the_flag_keeps_nothing(cache):
    builds_of(*mlp(), cache=False)

    assert not cache.exists()


def test_nothing_is_kept_or_used_without_an_untapped_program_to_check_it(cache):
    model, inputs = mlp()

    assert [builds_of(model, inputs, check_fidelity=False) for _ in range(2)] == [1, 1]
    assert not list(cache.rglob("*.zip"))


def test_the_inputs_are_not_kept(cache):
    model, (x,) = mlp()

    builds_of(model, (x,))

    (file,) = (cache / "builds").iterdir()
    assert x.numpy().tobytes() not in file.read_bytes()
    assert model.first.bias.detach().numpy().tobytes() in file.read_bytes()


def test_a_damaged_build_is_made_again(cache):
    model, inputs = mlp()
    builds_of(model, inputs)
    (file,) = (cache / "builds").iterdir()
    whole, bias = file.read_bytes(), model.first.bias.detach().numpy().tobytes()

    for data in (whole.replace(bias, bytes(len(bias))), whole[:-99]):
        file.write_bytes(data)
        assert builds_of(model, inputs) == 2
    assert builds_of(model, inputs) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes.")
@pytest.mark.parametrize("place", ["..", ".", "builds", "builds/*"])
def test_what_others_can_write_to_is_not_read(place, cache):
    model, inputs = mlp()
    assert [builds_of(model, inputs) for _ in range(2)] == [2, 1]

    next(cache.glob(place) if "*" in place else iter([cache / place])).chmod(0o777)

    assert builds_of(model, inputs) == 2


def test_the_builds_that_were_used_longest_ago_make_room(cache, monkeypatch):
    first, second, third = mlp(), mlp(), mlp()
    builds_of(*first)
    limit = 2.5 * next((cache / "builds").iterdir()).stat().st_size
    monkeypatch.setenv("ETTAP_CACHE_MIB", f"{limit / 2**20:f}")

    builds = [builds_of(*case) for case in (second, first, third, first, second)]

    assert builds == [2, 1, 2, 1, 2]
    assert sum(file.stat().st_size for file in (cache / "builds").iterdir()) <= limit


def test_a_build_larger_than_the_limit_is_not_kept(cache, monkeypatch):
    monkeypatch.setenv("ETTAP_CACHE_MIB", "0.001")

    builds_of(*mlp())

    assert not os.listdir(cache / "builds")


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("ETTAP_CACHE_MIB", "4 GB")

    with pytest.raises(ettap.EttapError, match="ETTAP_CACHE_MIB is a number of MiB"):
        ettap.diagnose(*mlp())


def test_it_works_without_a_place_for_the_cache(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))

    assert builds_of(*mlp()) == 2
