"""The code in the README and the docs runs, page by page, on a small model that XNNPACK gets wrong.

A block that needs a device or another SDK is marked `<!-- not run -->`, and is only parsed.
"""

import re
import runpy
import shlex
from pathlib import Path

import numpy
import pytest
import torch
import typer
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import ettap
from ettap.devtools.cli import app
from tests.support import wrong_cases
from tests.support.lowering import lower_tapped
from tests.test_cli import command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def build():
    torch.manual_seed(0)
    return wrong_cases.wrong_axis()


class Names(dict):
    """What the pages take for granted. The costly ones are made when a page asks for them."""

    def __missing__(self, name):
        makers = {
            "program": lambda: lower_tapped(self["model"], self["inputs"]),
            "report": lambda: ettap.diagnose(self["model"], self["inputs"], check_fidelity=False),
        }
        return self.setdefault(name, makers[name]())


def commands_in(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ettap ")]


@pytest.mark.filterwarnings("ignore::ettap.EttapWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, inputs = build()
    wrong_cases.skip_unless_wrong(model, inputs)
    torch.export.save(exported := torch.export.export(model, inputs), "model.pt2")
    numpy.save("x.npy", inputs[0].numpy())
    Path("models.py").write_text("from tests.test_docs import build\n")
    names = Names(model=model, inputs=inputs, ep=exported, ettap=ettap, torch=torch)
    names.update(
        XnnpackPartitioner=XnnpackPartitioner,
        to_edge_transform_and_lower=to_edge_transform_and_lower,
    )

    for not_run, language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            code = compile(block, page.name, "exec")
            if not not_run:
                exec(code, names)
        for name, *arguments in commands_in(block):
            if not_run:
                options = typer.main.get_command(app).commands[name].params
                flags = {word for word in arguments if word.startswith("--")}
                assert flags <= {flag for option in options for flag in option.opts}
            else:
                result = command(name, *arguments)
                assert result.exit_code in (0, 1), result.output
                assert isinstance(result.exception, SystemExit | None), result.exception


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(script), run_name="__main__")

    assert capsys.readouterr().out


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, anchor)


def test_the_api_page_has_every_public_name_and_option():
    from ettap.devtools.build.job import Options

    text = (ROOT / "docs" / "api.md").read_text()

    for name in (*ettap.__all__, *ettap.testing.__all__, *Options.__annotations__):
        assert re.search(rf"`(\w+\.)?{name}\b", text), name
