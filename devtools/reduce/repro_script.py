"""The script and the bug report of a repro."""

import platform
from collections.abc import Mapping
from importlib.metadata import version

import torch

from ettap.devtools.reduce.child import Outcome
from ettap.devtools.report.tables import fenced

WITH_PICKLED_SETTINGS = """
def lower(program, quantized):
    import pickle

    from executorch.exir import to_edge_transform_and_lower

    settings = pickle.loads((HERE / "lowering.pkl").read_bytes())
    config = settings.pop("backend_config")
    return to_edge_transform_and_lower(program, **settings).to_executorch(config)
"""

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


def script(set_up: str, lower: str, atol: list[float], *, quantized: bool) -> str:
    """None of the user's text goes into it."""
    rounded = [float(f"{value:.3g}") for value in atol]
    first = f"{set_up.strip()}\n".lstrip()
    return _SCRIPT.format(set_up=first, lower=lower.strip(), atol=rounded, quantized=quantized)


def bug_report(
    backend: str,
    ops: list[str],
    calls: list[str],
    outcome: Outcome,
    files: Mapping[str, str],
    findings: list[str],
) -> str:
    versions = [f"- {name} {version(name)}" for name in ("executorch", "torch", "torchao", "ettap")]
    machine = (
        f"{platform.system()} {platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    )
    parts = [
        f"# {backend}: {' + '.join(dict.fromkeys(ops))} {_WHAT[outcome.kind]}",
        "This graph is right in PyTorch:",
        fenced("\n".join(calls)),
        f"Lowered to {backend}, it {_WHAT[outcome.kind]}:",
        fenced(outcome.message),
        *findings,
        "## To reproduce",
        fenced("python repro.py"),
        "\n".join(
            ["| File | Content |", "|---|---|", *(f"| `{n}` | {t} |" for n, t in files.items())]
        ),
        "## Versions",
        "\n".join([*versions, f"- Python {platform.python_version()} on {machine}"]),
    ]
    return "\n\n".join(parts) + "\n"
