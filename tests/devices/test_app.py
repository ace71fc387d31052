"""For those who have only their app: one file there, and one back."""

from pathlib import Path

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap.api import lower
from ettap.cli import app
from ettap.targets.results import load_outputs
from tests.support.lowering import same_bits
from tests.support.nets import Function, decode_loop, mlp
from tests.support.reports import named


def as_an_app(pte, to):
    """What the lines in docs/devices.md do."""
    (output,) = Runtime.get().load_program(Path(pte)).load_method("forward").execute([])
    assert output.dtype == torch.uint8
    Path(to).write_bytes(output.numpy().tobytes())


def test_one_file_there_and_one_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(*mlp()), "m.pt2")
    Path("back").mkdir()
    Path("back/.DS_Store").write_bytes(bytes(9))

    with planted(Fault("last")):
        lowered = CliRunner().invoke(app, "lower m.pt2 --app back/app.pte --etrecord m.etrecord")
    as_an_app("back/app.pte", "back/phone (1).bin")
    result = CliRunner().invoke(app, "analyze m.etrecord --outputs back")

    assert (lowered.exit_code, result.exit_code) == (0, 1)
    assert result.stdout.split()[:2] == ["FAULTY:", "last"]


def cached():
    model, calls, shapes = decode_loop()
    return model, calls, {"dynamic_shapes": shapes}


def mixed():
    """Types that Kotlin's API cannot carry, sizes that are odd, and a layout of its own."""

    def forward(self, x, keep, times):
        h = self.conv(x)
        return h > 0, ~keep, h.bfloat16(), keep * times, 7

    x = torch.randn(1, 3, 3, 5).contiguous(memory_format=torch.channels_last)
    return Function(forward, conv=nn.Conv2d(3, 3, 1)), [(x, torch.tensor([True]), 2)], {}


@pytest.mark.core
@pytest.mark.parametrize("make", [cached, mixed])
def test_the_apps_file_is_the_run_that_the_host_makes(make, tmp_path):
    model, calls, options = make()
    pte, for_app, record, saved = (tmp_path / n for n in ("m.pte", "app.pte", "record", "saved"))
    lower(model, calls, pte=pte, app=for_app, etrecord=record, **options)

    as_an_app(for_app, saved)

    for got, own in zip(
        load_outputs(saved), ettap.run(pte, etrecord=record, taps_as_outputs=True), strict=True
    ):
        for part in ("taps", "state", "written"):
            assert getattr(got, part).keys() == getattr(own, part).keys()
            assert same_bits(getattr(got, part).values(), getattr(own, part).values())
        torch.testing.assert_close(list(got), list(own), rtol=0, atol=0)
    report = ettap.analyze(record, outputs=saved)
    assert (report.verdict, named(report), report.calls) == ("healthy", [], len(calls))


def test_another_models_file_is_refused(tmp_path):
    for name in ("a", "b"):
        lower(*mlp(), app=tmp_path / f"{name}.pte", etrecord=tmp_path / name)
    as_an_app(tmp_path / "a.pte", tmp_path / "saved")

    with pytest.raises(ettap.EttapError, match="another program"):
        ettap.analyze(tmp_path / "b", outputs=tmp_path / "saved")


def test_a_shape_that_depends_on_data_is_refused_and_nothing_written(tmp_path):
    model = Function(lambda self, x: (x > 0).nonzero())

    with pytest.raises(ettap.EttapError, match="depends on its data"):
        lower(model, (torch.randn(4),), app=tmp_path / "app.pte", etrecord=tmp_path / "record")

    assert not list(tmp_path.iterdir())
