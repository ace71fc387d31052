"""The script and the bug report of a repro."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import torch

from ettap.report.tables import fenced
from ettap.report.types import Mismatch
from ettap.search.outcome import Outcome

WITH_PICKLED_SETTINGS = """
def lower(program, quantized):
    import pickle

    from executorch.exir import to_edge_transform_and_lower

    settings = pickle.loads((HERE / "lowering.pkl").read_bytes())
    config = settings.pop("backend_config")
    return to_edge_transform_and_lower(program, **settings).to_executorch(config)
"""

PORTABLE = """
def lower(program, quantized):
    from executorch.exir import to_edge

    return to_edge(program).to_executorch()
"""

_INLINE = """\
{imports}
from executorch.runtime import Runtime
{set_up}

{model}

{lower}


program = lower(torch.export.export(model, inputs), quantized={quantized})
actual = Runtime.get().load_program(program.buffer).load_method("forward").execute(inputs)
for got, expected, atol in zip(actual, model(*inputs), {atol}):
    torch.testing.assert_close(got, expected, atol=atol, rtol=0, equal_nan=True)
"""
_FOR_QUANTIZED = (
    "import torchao.quantization.pt2e.quantize_pt2e",
    "import executorch.kernels.quantized",
)

_SCRIPT = '''\
"""Lowers model.pt2, runs it, and compares with PyTorch. It exits with 0 only if they agree.

Give the path of a .pte to run that in place of a new lowering, or --save PATH to only lower.
"""

import os  # noqa: F401
import sys
from pathlib import Path

import torch
import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401
from executorch.runtime import Runtime

HERE = Path(__file__).parent
QUANTIZED = {quantized}
ATOL = {atol}  # For each output; more than rounding explains.
{set_up}

{lower}


def main():
    program = torch.export.load(HERE / "model.pt2")
    inputs = torch.load(HERE / "inputs.pt", weights_only=True)
    expected = torch.load(HERE / "expected.pt", weights_only=True)
    if QUANTIZED:
        import executorch.kernels.quantized  # noqa: F401

    print("stage: lowering", flush=True)
    if sys.argv[1:2] == ["--save"]:
        Path(sys.argv[2]).write_bytes(lower(program, QUANTIZED).buffer)
        return
    pte = Path(sys.argv[1]).read_bytes() if sys.argv[1:] else lower(program, QUANTIZED).buffer
    print("stage: load", flush=True)
    method = Runtime.get().load_program(pte).load_method("forward")
    print("stage: execute", flush=True)
    actual = method.execute(inputs)
    print("stage: compare", flush=True)
    for got, wanted, atol in zip(actual, expected, ATOL, strict=True):
        torch.testing.assert_close(got, wanted, atol=atol, rtol=0, equal_nan=True)
    print("The outputs agree with PyTorch's.")


if __name__ == "__main__":
    main()
'''
_WHAT = {
    "lowering": "fails to lower",
    "load": "fails to load",
    "execute": "fails to execute",
    "wrong": "gives wrong results",
}


def script(
    set_up: str, lower: str, atol: list[float], *, quantized: bool, model: str | None = None
) -> str:
    """With the source of a `model` it needs no file. None of the user's text goes into it."""
    parts = {
        "set_up": f"{set_up.strip()}\n".lstrip(),
        "lower": lower.strip(),
        "atol": [float(f"{value:.3g}") for value in atol],
        "quantized": quantized,
    }
    if model is None:
        return _SCRIPT.format(**parts)
    imports = [*["import os", "import sys", ""] * bool(set_up), "import torch"]
    imports += _FOR_QUANTIZED * quantized
    return _INLINE.format(imports="\n".join(imports), model=model, **parts)


@dataclass(frozen=True)
class Finding:
    """All that a bug report says."""

    backend: str
    ops: list[str]
    calls: list[str]
    outcome: Outcome
    mismatches: Sequence[Mismatch]
    remarks: list[str]
    right_alone: list[str]
    inline: str | None
    files: Mapping[str, str]


def bug_report(found: Finding) -> str:
    what = _WHAT[found.outcome.kind]
    parts = [
        f"# {found.backend}: {' + '.join(dict.fromkeys(found.ops))} {what}",
        "This graph is right in PyTorch:",
        fenced("\n".join(found.calls)),
        f"Lowered to {found.backend}, it {what}:",
        fenced(found.outcome.message),
    ]
    if found.mismatches:
        rows = (
            f"| {list(m.index)} | {m.reference:.7g} | {m.actual:.7g} |" for m in found.mismatches
        )
        parts.append("\n".join(["| Element | Expected | Got |", "|---|---|---|", *rows]))
    parts += found.remarks
    if found.right_alone:
        parts += "## What is right", "\n".join(f"- {line}" for line in found.right_alone)
    parts.append("## To reproduce")
    if found.inline:
        parts.append(f"```python\n{found.inline}```")
    else:
        rows = (f"| `{name}` | {content} |" for name, content in found.files.items())
        parts += (
            "It needs the attached files: `python repro.py`.",
            "\n".join(["| File | Content |", "|---|---|", *rows]),
        )
    versions = [f"- {name} {version(name)}" for name in ("executorch", "torch", "torchao", "ettap")]
    machine = (
        f"{platform.system()} {platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    )
    versions.append(f"- Python {platform.python_version()} on {machine}")
    return "\n\n".join([*parts, "## Versions", "\n".join(versions)]) + "\n"
