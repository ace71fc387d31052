"""Inputs, code and stored files mean what their author meant, or are refused with the cause."""

import json
import math
import sys
from pathlib import Path

import numpy
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.nn.utils import parametrizations, prune, weight_norm

import ettap
from ettap.cli import importing
from ettap.cli.loading import load_case
from ettap.etrecord.etrecord import load_record
from ettap.model.exported import exported_model
from ettap.model.input_files import InputFiles
from tests.support import wrong_cases
from tests.support.lowering import lower, lower_tapped
from tests.support.nets import mlp
from tests.support.reports import named

pytestmark = pytest.mark.slow


class Batch(nn.Module):
    def forward(self, batch):
        return torch.log(batch["pos"]) + batch["neg"]


class Image(nn.Module):
    def forward(self, batch):
        return batch["image"] + 1


class Capitals(nn.Module):
    def forward(self, X, inputIds):
        return X - inputIds


def batches():
    given = {"pos": torch.rand(4, 8) + 1, "neg": -torch.rand(4, 8) - 1}
    return given, dict(reversed(given.items()))


def test_a_dict_goes_by_its_keys_everywhere(tmp_path):
    given, swapped = batches()
    exported, program = torch.export.export(Batch(), (given,)), lower_tapped(Batch(), (given,))

    for inputs in ((swapped,), swapped):
        for model in (Batch().eval(), exported):
            report = ettap.diagnose(model, [(given,), inputs], check_fidelity=False)
            assert (report.verdict, report.outputs.sqnr > 100) == ("healthy", True)
        for form in (program, program.buffer):
            torch.testing.assert_close(ettap.run(form, inputs)[0], Batch()(given))
        ettap.save_etrecord(program, tmp_path / "r", inputs)
        torch.testing.assert_close(load_record(tmp_path / "r").calls[0], [*given.values()])


def test_wrong_keys_are_refused(tmp_path):
    given, _ = batches()
    wrong, program = ({"a": given["pos"], "b": given["neg"]},), lower_tapped(Batch(), (given,))

    for use in (
        lambda: ettap.diagnose(torch.export.export(Batch(), (given,)), wrong),
        lambda: ettap.diagnose(Batch(), (given,), quantize="int8", calibration=[wrong]),
        lambda: ettap.run(program.buffer, wrong),
        lambda: ettap.save_etrecord(program, tmp_path / "r", wrong),
    ):
        with pytest.raises(ettap.EttapError, match=r"\['pos', 'neg'\], not \['a', 'b'\]"):
            use()


def test_keywords_in_a_tuple_go_by_their_names():
    x, ids = torch.randn(3), torch.randn(3)
    program = lower(Capitals(), (x, ids))

    torch.testing.assert_close(ettap.run(program, ({"inputIds": ids, "X": x},))[0], x - ids)


def test_so_do_calibration_dicts():
    given, swapped = batches()

    first, second = (
        ettap.diagnose(Batch().eval(), (given,), quantize="int8", calibration=[data]).loss
        for data in ((given,), swapped)
    )

    assert first == second


@pytest.mark.parametrize("is_exported", [False, True])
def test_saved_inputs_as_people_have_them(is_exported, tmp_path):
    (given, swapped), x, ids = batches(), torch.randn(3), torch.randn(3)
    numpy.savez(tmp_path / "names.npz", inputIds=ids, X=x)
    numpy.savez(tmp_path / "batch.npz", **swapped)
    for name, content in {
        "batch": swapped,
        "image": {"image": x},
        "batches": [swapped, given],
        "lists": [[x, ids], [ids, x]],
    }.items():
        torch.save(content, tmp_path / f"{name}.pt")

    for name, module, example, expected in (
        ("names.npz", Capitals(), (x, ids), [[x, ids]]),
        ("lists.pt", Capitals(), (x, ids), [[x, ids], [ids, x]]),
        ("batch.npz", Batch(), (swapped,), [[*swapped.values()]]),
        ("batch.pt", Batch(), (swapped,), [[*swapped.values()]]),
        ("batches.pt", Batch(), (swapped,), [[*swapped.values()]] * 2),
        ("image.pt", Image(), ({"image": x},), [[x]]),
    ):
        model = torch.export.export(module, example) if is_exported else module
        torch.testing.assert_close(
            exported_model(model, InputFiles([tmp_path / name])).given, expected
        )


def test_a_list_of_lists():
    x, ids = torch.randn(3), torch.randn(3)

    report = ettap.diagnose(Capitals().eval(), [[x, ids], [ids, x]])

    assert (report.verdict, report.calls) == ("healthy", 2)


@pytest.mark.parametrize(
    "wrap",
    [weight_norm, parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)],
)
def test_weights_that_are_computed(wrap):
    model, inputs = mlp()
    wrap(model.first)

    report = ettap.diagnose(model, inputs)

    # XNNPACK gets a pruned linear layer wrong.
    is_right = torch.allclose(ettap.run(lower(model, inputs), inputs)[0], model(*inputs), atol=1e-5)
    assert named(report) == ([] if is_right else [("first", "backend")])
    assert report.verdict == ("healthy" if is_right else "faulty")


@pytest.fixture
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(importing, "_folders", [])
    yield
    for name in [name for name in sys.modules if name.rstrip("_") in ("model", "sizes")]:
        del sys.modules[name]


BUILD = "import sizes, torch\ndef build(): return torch.nn.Linear({}, sizes.WIDTH)\n"


@pytest.mark.usefixtures("_own_imports")
@pytest.mark.parametrize("name", ["model.py", "profile.py", "resnet_v1.5.py", "my model.py"])
def test_files_of_one_name_and_their_neighbours_are_kept_apart(name, tmp_path):
    for version in (1, 2):
        (folder := tmp_path / f"v{version}").mkdir()
        (folder / name).write_text(BUILD.format(version))
        (folder / "sizes.py").write_text(f"WIDTH = {version}")

    case = load_case(f"{tmp_path}/v1/{name}:build", None, reference=f"{tmp_path}/v2/{name}:build")

    assert (case["model"].weight.shape, case["reference"].weight.shape) == ((1, 1), (2, 2))
    assert hasattr(__import__("profile"), "Profile")


def test_a_journal_is_of_one_partitioner(tmp_path):
    model, inputs = wrong_cases.wrong_axis()
    wrong_cases.skip_unless_wrong(model, inputs)
    per_op, journal = XnnpackPartitioner(per_op_mode=True), tmp_path / "j"
    assert ettap.ablate(model, inputs, partitioner=per_op, journal=journal).verdict == "healthy"

    with pytest.raises(ettap.EttapError, match="other settings"):
        ettap.ablate(model, inputs, journal=journal)
    assert ettap.ablate(model, inputs, partitioner=per_op, journal=journal).resumed == 2

    header, *lines = journal.read_text().splitlines()
    first_version = {key: json.loads(header)[key] for key in ("format", "search")} | {"version": 1}
    journal.write_text("\n".join([json.dumps(first_version), *lines]))
    found = ettap.ablate(model, inputs, journal=journal)
    assert (named(found), found.resumed) == ([("bad", "backend")], 0)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ((nn.Linear(3, 4), (torch.ones(4, 3),)), r"takes torch.float32 \[4, 3\]"),
        ((nn.Linear(8, 5), (torch.ones(4, 8),)), r"gives torch.float32 \[4, 5\]"),
        ((Capitals(), (torch.ones(4, 8), torch.ones(4, 8))), "takes"),
    ],
)
def test_another_models_pte_is_not_blamed_on_the_inputs(other, words):
    with pytest.raises(ettap.EttapError, match=f"shipped .pte is not this model's: it {words}"):
        ettap.diagnose(*mlp(), shipped=lower(*other).buffer, check_fidelity=False)


def test_a_stored_report_with_nulls_for_nan():
    report = ettap.Report.load(Path(__file__).with_name("data") / "v1" / "nan.json")

    worst = [each for row in report.rows if row.detail for each in row.detail.worst]
    assert any(math.isnan(each.reference) for each in worst)
    assert ettap.diff(report, report).is_worse is False
