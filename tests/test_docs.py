"""The code in the README and the docs runs, page by page, on a small model that XNNPACK gets wrong.

A block that needs a device or another SDK is marked `<!-- not run -->`, and is only parsed.
"""

import re
import runpy
import shlex
import sys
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


# Of a command on the faulty model. The others exit with 0.
EXIT_CODES = {"diagnose": 1, "analyze": 1, "ablate": 1, "show": 1}
PRINTED = {
    # The convolution's row is right to 100 dB, and the softmax has a row of its own.
    "drop_in.py": r"aten_relu_default +0 +\[1\d\d\.\d+\].*aten__softmax_default +4 +\[",
    "kv_cache.py": r"^HEALTHY: All 7 observed values",
}

EXPORT = """
import torch
from tests.support.lowering import lower
program = torch.export.load("model.pt2")
open("model.pte", "wb").write(lower(program.module(), program.example_inputs[0]).buffer)
"""


def build():
    """Any real fault will do, so that the pages still run once upstream has mended one."""
    for case in (wrong_cases.wrong_axis, wrong_cases.dropped_argument):
        torch.manual_seed(0)
        if wrong_cases.is_wrong(*(made := case())):
            return made
    raise AssertionError("XNNPACK gets all of these right now. Give the docs another fault.")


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
    torch.export.save(exported := torch.export.export(model, inputs), "model.pt2")
    numpy.save("x.npy", inputs[0].numpy())
    Path("models.py").write_text("from tests.test_docs import build\n")
    Path("export.py").write_text(EXPORT)
    monkeypatch.setattr(sys, "path", list(sys.path))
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
                flags = {word for word in arguments if word.startswith("--")} - {"--"}
                assert flags <= {flag for option in options for flag in option.opts}
            else:
                result = command(name, *arguments)
                assert result.exit_code == EXIT_CODES.get(name, 0), result.output
                assert isinstance(result.exception, SystemExit | None), result.exception


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(script), run_name="__main__")

    assert re.search(PRINTED[script.name], capsys.readouterr().out, re.DOTALL)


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
