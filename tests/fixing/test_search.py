import copy
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ettap
from benchmarks.faults import Fault, planted
from ettap import metrics
from ettap.backends import backend_named
from ettap.fixing import candidates
from ettap.lowering.lowering import Lowering
from ettap.recording.apply import FixApplier
from ettap.report.fix_file import FixFile
from tests.support import lossy
from tests.support.cluster import dask_client
from tests.support.lowering import lower, quantized
from tests.test_cli import command

pytestmark = pytest.mark.slow

TARGET = {"metric": metrics.sqnr, "min_score": 28}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def with_the_lines(code, model, inputs, calibration):
    exec(code, script := {"quantizer": backend_named("xnnpack").quantizers["int8"]()})
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), script["quantizer"])
    for call in calibration:
        prepared(*call)
    return lower(convert_pt2e(prepared), inputs)


@pytest.mark.parametrize(
    "case, cures",
    [
        (lossy.clipped, {"ranges"}),
        (lossy.outlying_weights, {"in_float"}),
        (lossy.uneven_channels, {"finer", "in_float"}),
        (lossy.boxes_and_scores, {"in_float"}),
    ],
)
def test_the_cheapest_cure_is_found_without_lowering_any_candidate(case, cures, monkeypatch):
    (model, inputs, options), steps, builds, emit = case(), [], [], Lowering.emitted
    monkeypatch.setattr(Lowering, "emitted", lambda *args: builds.append(1) or emit(*args))

    fix = ettap.fix(model, inputs, **options, **TARGET, progress=steps.append)

    assert fix.verified, fix
    assert {name for name in ("ranges", "finer", "in_float") if getattr(fix, name)} == cures, fix
    assert len(builds) == fix.before.builds + fix.after.builds + 1  # And the float model.
    assert sum(step.startswith("Candidate") for step in steps) == len(fix.curve) > 1
    assert fix.curve[0].score == pytest.approx(fix.before.outputs.score, abs=1)
    assert "No data was held back" in str(fix)
    pasted = with_the_lines(fix.code, model, inputs, options.get("calibration", [inputs]))
    (own,), (theirs,) = (ettap.run(program, inputs) for program in (fix.program, pasted))
    assert torch.equal(own, theirs) and metrics.sqnr(model(*inputs), own) >= 28


def test_a_convolution_with_its_batch_norm():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()

    fix = ettap.fix(
        model, (torch.randn(1, 3, 9, 9),), quantize="int8", metric=metrics.sqnr, min_score=80
    )

    assert (fix.verified, fix.in_float) == (True, ("0",))


def test_two_faults_that_hide_each_other_and_a_backends_fault_are_all_mended():
    model = nn.Sequential(lossy.outlying_weights()[0], lossy.outlying_weights()[0]).eval()

    with planted(Fault("1.2", size=0.5)):
        fix = ettap.fix(
            model, (torch.randn(32, 16),), quantize="int8", metric=metrics.sqnr, min_score=34
        )

    assert fix.verified, fix
    assert (fix.modules, "1.1" in fix.in_float, len(fix.in_float) < 4) == (("1.2",), True, True), (
        fix
    )


def test_a_search_resumes_and_runs_through_an_executor(tmp_path, monkeypatch):
    model, inputs, options = lossy.uneven_channels()
    options |= {**TARGET, "journal": tmp_path / "journal"}

    def interrupt(step):
        if step.startswith("Candidate 2"):
            raise KeyboardInterrupt

    with ThreadPoolExecutor(2) as pool, pytest.raises(KeyboardInterrupt):
        ettap.fix(model, inputs, **options, executor=pool, workers=2, progress=interrupt)
    kept, tried, harm = (tmp_path / "journal").read_text().count("\n"), [], candidates._harm
    monkeypatch.setattr(candidates, "_harm", lambda *args: tried.append(1) or harm(*args))

    assert ettap.fix(model, inputs, **options).verified
    assert len(tried) < 9 < kept


def test_a_dask_cluster_finds_the_same_fix(tmp_path):
    distributed = pytest.importorskip("distributed")
    model, inputs, options = lossy.uneven_channels()
    options |= TARGET

    with dask_client() as client, distributed.get_task_stream(client) as sent:
        there = ettap.fix(model, inputs, **options, executor=client, journal=tmp_path / "a")
    here = ettap.fix(model, inputs, **options, journal=tmp_path / "b")

    assert sent.data and there.verified
    assert there.code == here.code and set(here.curve) <= set(there.curve)


def test_the_command_streams_a_folder_and_holds_a_third_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, _, _ = lossy.outlying_weights()
    torch.export.save(torch.export.export(model, (torch.randn(1, 16),)), "m.pt2")
    (tmp_path / "data").mkdir()
    numpy.save("data/first.npy", torch.randn(40, 16).numpy())
    torch.save(torch.randn(20, 16), "data/more.pt")
    (tmp_path / "data" / "README.txt").write_text("Not a sample.")
    flags = ["--quantize", "int8", "--metric", "sqnr", "--min-score", 28, "--html", "r.html"]

    result = command("fix", "m.pt2", *flags, "--samples", "data", "--calibration", "data")

    assert result.exit_code == 0, result.output
    assert "On 20 calls that the search has not seen" in result.stdout


def test_a_fix_that_fails_on_held_out_data_is_not_verified():
    model, (x,), options = lossy.outlying_weights()
    loops = (lambda run: metrics.sqnr(model(x), run(x)), lambda run: 0.0)

    fix = ettap.fix(model, (x,), **options, evaluate=loops, min_score=28)

    assert (fix.verified, fix.program) == (False, None)
    assert "scores 0; 28 passes" in str(fix)


def by_pt2e():
    model, inputs, _ = lossy.uneven_channels()
    return model, inputs, lambda: lower(quantized(model, inputs), inputs)


def by_torchao():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3))).eval()
    model[1].weight.data[:, 0], model[0].weight.data[0] = 2, 0
    inputs = (torch.randn(16, 32),)

    def export():
        own = nn.Sequential(copy.deepcopy(model))
        quantize_(own[0], Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
        return lower(own, inputs)

    return model, inputs, export


@pytest.mark.parametrize("flow, least", [(by_pt2e, 28), (by_torchao, 16)])
def test_a_captured_export_is_mended_through_apply(flow, least, tmp_path):
    model, inputs, export = flow()
    with ettap.capture() as captured:
        export()

    fix = ettap.fix(captured, metric=metrics.sqnr, min_score=least)
    fix.save(tmp_path / "fix.json")
    with FixApplier(FixFile.load(tmp_path / "fix.json")).watching():
        applied = export()

    assert fix.verified and fix.finer, fix
    (own,), (theirs,) = (ettap.run(program, inputs) for program in (fix.program, applied))
    assert torch.equal(own, theirs) and metrics.sqnr(model(*inputs), own) >= least
