"""The code in the README and the docs runs, page by page, and prints what the page shows.

A page that names no model of its own gets a small one that XNNPACK gets wrong. A `text` block is
the output of the block before it. A block that needs a device or another SDK is marked
`<!-- not run -->`, and is only parsed. test_upstream_faults.py runs the `pycon` blocks, and
test_install.py the README's commands.
"""

import contextlib
import functools
import io
import json
import math
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import typer
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import ettap
from ettap.cli import app
from ettap.cli.commands import split_off_command
from tests.support import wrong_cases
from tests.support.lowering import lower_tapped
from tests.test_cli import command

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh|text)\n(.*?)```", re.DOTALL)
FIGURE = re.compile(r"(?<![\w.])(-?\d+\.\d+(?:e-?\d+)?(?: dB)?|exact)")
# Above the first, an SQNR tells of fp32's last bits. A row that is exact has no floor.
LAST_BITS_DB, FP32_FLOOR_DB = 120, 85

# Of a command on a faulty model, unless it ends in "# Exits with N." The others exit with 0.
EXIT_CODES = {"diagnose": 1, "analyze": 1, "ablate": 1, "show": 1}
PRINTED = {
    # The convolution's row is right to 100 dB, and the softmax has a row of its own.
    "drop_in.py": r"aten_relu_default +0 +\[1\d\d\.\d+\].*aten__softmax_default +4 +\[",
    "kv_cache.py": r"^HEALTHY: All 7 observed values",
}
RUN_BY_A_PAGE = {"export.py": "README.md", "symptoms.py": "docs/symptoms.md"}
CONVERTER = "llama_checkpoint.py"

EXPORT = """
import torch
from tests.support.lowering import lower
program = torch.export.load("model.pt2")
open("model.pte", "wb").write(lower(program.module(), program.example_inputs[0]).buffer)
"""


def build():
    case = real_fault()
    torch.manual_seed(0)
    return case()


@functools.cache
def real_fault():
    """Any will do, so that the pages still run once upstream has mended one."""
    for case in (wrong_cases.wrong_axis, wrong_cases.dropped_argument):
        torch.manual_seed(0)
        if wrong_cases.is_wrong(*case()):
            return case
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
    """The words of each, and the exit code that the page promises."""
    for line in block.replace("\\\n", " ").splitlines():
        if line.startswith(("ettap ", "./ettap_runner ")):
            words, said = shlex.split(line, comments=True), re.search(r"# Exits with (\d)", line)
            yield words, int(said[1]) if said else EXIT_CODES.get(words[1], 0)


def run_command(words, exit_code):
    if words[0] != "ettap":
        assert subprocess.run(words).returncode == exit_code
        return ""
    result = command(*words[1:])
    assert result.exit_code == exit_code, result.output
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result.stdout


def is_same_figure(shown, printed):
    """The last bits of fp32 differ from processor to processor, and so does an SQNR of those."""
    one, other = (float(x.replace("exact", "inf").removesuffix(" dB")) for x in (shown, printed))
    if shown.endswith(("dB", "exact")) != printed.endswith(("dB", "exact")):
        return False
    if shown.endswith(("dB", "exact")):
        least = FP32_FLOOR_DB if math.inf in (one, other) else LAST_BITS_DB
        return min(one, other) >= least or abs(one - other) < 0.15
    return math.isclose(one, other, rel_tol=1e-4)


def shows(shown, printed):
    """Word for word, however the lines are broken. "..." stands for what the page leaves out."""
    shown, printed = (" ".join(re.sub("─+", "─", text).split()) for text in (shown, printed))
    parts = [FIGURE.split(part.strip())[::2] for part in shown.split("...")]
    pattern = ".*?".join(FIGURE.pattern.join(map(re.escape, part)) for part in parts)
    found = re.fullmatch(pattern, printed)
    figures = [x for part in shown.split("...") for x in FIGURE.findall(part)]
    return bool(found) and all(map(is_same_figure, figures, found.groups()))


@pytest.mark.parametrize(
    ("shown", "holds"),
    [
        ("FAULTY: bad, 7.2 dB and 140.0 dB;\n  got 0.25.", True),
        ("FAULTY: ... and exact; ...", True),
        ("FAULTY: bad, 7.2 dB", False),
        ("FAULTY: last, ...", False),
        ("... 7.4 dB and ...", False),
        ("... and 90.0 dB; ...", False),
        ("... got 0.251.", False),
    ],
)
def test_shown_output_is_compared(shown, holds):
    assert shows(shown, "FAULTY: bad, 7.2 dB and 133.2 dB; got 0.2500001.") == holds


@pytest.mark.filterwarnings("ignore::ettap.EttapWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, inputs = build()
    torch.export.save(exported := torch.export.export(model, inputs), "model.pt2")
    numpy.save("x.npy", inputs[0].numpy())
    Path("models.py").write_text("from tests.test_docs import build\n")
    Path("export.py").write_text(EXPORT)
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = Names(model=model, inputs=inputs, ep=exported, ettap=ettap, torch=torch)
    names.update(
        XnnpackPartitioner=XnnpackPartitioner,
        to_edge_transform_and_lower=to_edge_transform_and_lower,
    )

    printed = ""
    for not_run, language, block in BLOCK.findall(page.read_text()):
        if language == "text" and not not_run:
            assert printed and shows(block, printed), f"Shown:\n{block}\nPrinted:\n{printed}"
        printed = ""
        if language == "python":
            code = compile(block, page.name, "exec")
            if not not_run:
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(code, names)
                printed = output.getvalue()
        for words, exit_code in commands_in(block) if language == "sh" else ():
            if not_run:
                options = typer.main.get_command(app).commands[words[1]].params
                flags = {word for word in split_off_command(words)[0] if word.startswith("--")}
                assert flags <= {flag for option in options for flag in option.opts}
            else:
                printed += run_command(words, exit_code)


def test_every_example_is_run():
    assert {script.name for script in ROOT.glob("examples/*.py")} == {
        *PRINTED,
        *RUN_BY_A_PAGE,
        CONVERTER,
    }
    for name, page in RUN_BY_A_PAGE.items():
        assert re.search(rf"^ettap .* examples/{name}", (ROOT / page).read_text(), re.MULTILINE)


@pytest.mark.parametrize("script", [ROOT / "examples" / n for n in PRINTED], ids=lambda p: p.name)
def test_an_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(script), run_name="__main__")

    assert re.search(PRINTED[script.name], capsys.readouterr().out, re.DOTALL)


@pytest.mark.backends
def test_the_converted_checkpoint_is_the_same_model(tmp_path, monkeypatch):
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    original, tokens = LlamaForCausalLM(LlamaConfig(**sizes, **heads)), torch.arange(7)[None]
    original.save_pretrained(tmp_path / "original")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [CONVERTER, "original"])

    runpy.run_path(str(ROOT / "examples" / CONVERTER), run_name="__main__")

    converted = construct_transformer(ModelArgs(**json.loads(Path("params.json").read_text())))
    converted.load_state_dict(torch.load("weights.pth"))
    torch.testing.assert_close(converted(tokens), original(tokens).logits[:, -1])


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
    from ettap.jobs.job import Options

    text = (ROOT / "docs" / "api.md").read_text()

    for name in (*ettap.__all__, *ettap.testing.__all__, *Options.__annotations__):
        assert re.search(rf"`(\w+\.)?{name}\b", text), name


def test_the_reference_of_commands_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "commands.py"), run_name="__main__")

    assert capsys.readouterr().out == (ROOT / "docs" / "commands.md").read_text("utf-8")


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))

    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
