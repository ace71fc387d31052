"""Inputs as people have them: files, folders and pictures."""

from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import ettap
from ettap.model.exported import exported_model
from ettap.model.input_files import InputFiles
from tests.support.lowering import lower
from tests.support.nets import Function, mlp
from tests.test_cli import command


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calls(model, *paths, example=None):
    return exported_model(model, InputFiles(paths, example)).given


def save(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    numpy.save(path, numpy.asarray(value))


class Pair(nn.Module):
    def forward(self, second, first):
        return second - first


A, B = torch.arange(6.0).reshape(2, 3), torch.ones(2, 3)
WRITERS = {
    "tuple.pt": lambda path: torch.save((A, B), path),
    "list.pt": lambda path: torch.save([A, B], path),
    "calls.pt": lambda path: torch.save([(A, B)], path),
    "dict.pt": lambda path: torch.save({"first": B, "second": A}, path),
    "old.pt": lambda path: torch.save((A, B), path, _use_new_zipfile_serialization=False),
    "named.npz": lambda path: numpy.savez(path, first=B, second=A),
    "plain.npz": lambda path: numpy.savez(path, numpy.asfortranarray(A), B.numpy().astype(">f4")),
    "double.npz": lambda path: numpy.savez(path, A.double(), B.double()),
    "named.safetensors": lambda path: safetensors.torch.save_file({"first": B, "second": A}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_inputs_in_the_models_order(name, tmp_path):
    WRITERS[name](name)

    torch.testing.assert_close(calls(Pair(), name), [[A, B]], check_stride=True)

    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:70])
    with pytest.raises(ettap.EttapError, match="cut short"):
        calls(Pair(), name)


def test_one_file_for_each_input_or_for_each_call():
    save("a.npy", A)
    save("b.npy", B)

    torch.testing.assert_close(calls(Pair(), "a.npy", "b.npy"), [[A, B]])
    torch.testing.assert_close(calls(nn.Tanh(), "a.npy", "b.npy"), [[A], [B]])


@pytest.mark.parametrize(
    "layout", ["data/{n}/{name}", "data/{name}/{n}", "data/{name}_{n}", "data/{n}-{name}"]
)
def test_files_of_one_input_each_go_by_their_names(layout):
    for n in (2, 10):
        for name, value in {"second": A + n, "first": B}.items():
            save(layout.format(n=n, name=name) + ".npy", value)
    save("data/.ipynb_checkpoints/first.npy", torch.zeros(1))
    save("data/__MACOSX/first.npy", torch.zeros(1))

    torch.testing.assert_close(calls(Pair(), "data"), [[A + 2, B], [A + 10, B]])


def test_names_win_over_the_order_of_the_flags():
    save("first.npy", B)
    save("second.npy", A)

    torch.testing.assert_close(calls(Pair(), "first.npy", "second.npy"), [[A, B]])


def test_what_is_ambiguous_is_not_guessed_at():
    safetensors.torch.save_file({"a": A, "b": B}, "x.safetensors")
    save("data/a.npy", A)
    save("data/b.npy", B)
    save("pixels.npy", numpy.zeros((1, 3, 8, 8), "uint8"))
    save("halves.npy", [[0.5, 1.0]])
    conv = torch.export.export(nn.Conv2d(3, 4, 3), (torch.rand(1, 3, 8, 8),))
    table = torch.export.export(nn.Embedding(4, 2), (torch.tensor([[0, 1]]),))

    for model, path, said in [
        (Pair(), "x.safetensors", "inputs are second, first"),
        (Pair(), "data", "do not tell which is which.*a.npy and b.npy"),
        (conv, "pixels.npy", "pixels.npy: .* 0 to 255, or 0 to 1"),
        (table, "halves.npy", "torch.int64 cannot hold"),
    ]:
        with pytest.raises(ettap.EttapError, match=said):
            calls(model, path)


def test_an_inputs_file_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(Touches(), "x.pt")

    with pytest.raises(ettap.EttapError, match="can run code"):
        calls(Pair(), "x.pt")
    assert not (tmp_path / "touched").exists()


@given(st.sampled_from(["float64", "float32", "int64"]), st.sampled_from([(), (1,), (3,)]))
def test_the_dtype_and_the_batch_axis_become_the_models(dtype, batch):
    program = torch.export.export(nn.Tanh(), (torch.rand(1, 4),))
    values = torch.randint(9, (*batch, 4)).float()
    save("x.npy", values.numpy().astype(dtype))

    torch.testing.assert_close(calls(program, "x.npy"), [[x] for x in values.view(-1, 1, 4)])


@pytest.mark.parametrize("is_planar", [True, False])
def test_a_picture_is_upright_and_scaled_to_one(is_planar):
    pixels = torch.randint(256, (6, 8, 3), dtype=torch.uint8)
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(pixels.flip(0, 1).numpy()).save("photo.png", exif=exif)
    wanted = (pixels.permute(2, 0, 1) if is_planar else pixels)[None].contiguous() / 255

    program = torch.export.export(nn.Tanh(), (wanted,))

    torch.testing.assert_close(calls(program, "photo.png"), [[wanted]], check_stride=True)


def test_the_report_says_how_a_picture_was_scaled():
    Image.new("L", (40, 30), 51).save("photo.JPG")
    model, example = nn.Conv2d(3, 4, 3).eval(), (torch.rand(1, 3, 8, 8),)

    report = ettap.diagnose(torch.export.export(model, example), "photo.JPG", check_fidelity=False)

    assert "read as RGB, resized and cropped about the centre to 8x8, scaled to 0..1" in str(report)
    torch.testing.assert_close(
        calls(model, "photo.JPG", example=example), [[torch.full((1, 3, 8, 8), 0.2)]]
    )


def scaled_addmm():
    """XNNPACK drops alpha, which shows only if the product is not zero."""

    def forward(self, x):
        return torch.addmm(self.fc.bias, x.relu(), self.fc.weight, alpha=2)

    return torch.export.export(Function(forward, fc=nn.Linear(4, 4)), (torch.randn(2, 4),))


@pytest.mark.slow
@pytest.mark.parametrize("count", [6, 40])
def test_every_file_of_a_folder_is_checked(count):
    program = scaled_addmm()
    for index in range(count):
        save(f"data/{index}.npy", -torch.rand(2, 4))
    quiet = ettap.diagnose(program, "data")
    save(f"data/{count - 1}.npy", torch.rand(2, 4))

    report = ettap.diagnose(program, "data")

    assert (quiet.verdict, quiet.builds, report.verdict) == ("healthy", 2, "faulty")
    names = next(note for note in report.notes if "ounted from 0" in note).split(" are ")[-1]
    assert names.rstrip(".").split(", ")[report.culprits[0].call] == f"{count - 1}.npy"
    assert ettap.fix(program, "data").verified
    assert ettap.repro(program, "data", "bug").verified


@pytest.mark.slow
def test_all_of_a_folder_calibrates_and_is_scored_and_a_bad_file_is_named():
    program = torch.export.export(nn.Linear(4, 4).eval(), (torch.randn(1, 4),))
    for index in range(30):
        save(f"data/{index}.npy", torch.randn(4) * (1 if index < 25 else 30))
    options = {"quantize": "int8", "metric": ettap.metrics.sqnr}

    report = ettap.diagnose(program, "data", **options)

    assert report.quantization[0].range.representable[1] > 10
    assert "All 30 calls" in str(report) and report.outputs.score_error
    save("data/labels.npy", torch.arange(30))
    with pytest.raises(ettap.EttapError, match=r"labels\.npy: Input"):
        ettap.diagnose(program, "data")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("diagnose m.pte", "'m.pte' is a lowered program (.pte), and no model. `ettap diagnose"),
        ("show m.pte", "`ettap diff m.pte OTHER.pte"),
        ("apply m.pte -- python export.py", "is a lowered program"),
        ("analyze m.pte --outputs x.pt", "is a lowered program (.pte), and no ETRecord"),
        ("diagnose m.pt2 --inputs m.pte", "and no inputs file"),
        ("diagnose m.pt2 --shipped m.pt2", "is an exported model (.pt2), and no shipped program"),
        ("diagnose x.pt", "tensors or a checkpoint"),
        ("diagnose r.json", "`ettap show r.json`"),
        ("diagnose export.py", "`ettap diagnose -- python export.py`"),
        ("diff m.pt2 m.pt2", "compare the two reports"),
        ("diff r.json m.pte", "cannot be compared with a .pte"),
        ("diff x.pt m.pte", "tensors or a checkpoint"),
    ],
)
def test_a_file_of_the_wrong_kind_is_named(words, said, files, monkeypatch):
    monkeypatch.chdir(files)

    result = command(*words.split())

    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, (model, inputs) = tmp_path_factory.mktemp("kinds"), mlp()
    (folder / "m.pte").write_bytes(lower(model, inputs).buffer)
    (folder / "export.py").write_text("print()\n")
    torch.export.save(torch.export.export(model, inputs), folder / "m.pt2")
    torch.save(inputs, folder / "x.pt")
    ettap.Report.of_failure(None).to_json(folder / "r.json")
    return folder
