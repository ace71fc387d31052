"""SmolLM2-135M through export_llm with 4-bit weights: the report, and its time and memory.

Memory is the peak of the summed proportional set sizes of a command's processes. It needs Linux.

Usage: python -m benchmarks.language_models [--blocks N] [--keep FOLDER] [coreml] [qnn]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import exporters
from benchmarks.quiet import be_quiet
from ettap.backends import backend_named

_FOUR_BITS = {
    "coreml": "backend.coreml.quantize=b4w",
    "qnn": "quantization.pt2e_quantize=qnn_16a4w",
}
_SAMPLING = 2.0


def measured(words: list[str], folder: Path, log: str) -> tuple[float, float]:
    """Seconds and GiB, from an empty cache of ettap's."""
    with tempfile.TemporaryDirectory() as cache, (folder / log).open("w") as output:
        variables = exporters.environment(folder) | {"XDG_CACHE_HOME": cache}
        variables["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(
            words, cwd=folder, env=variables, stdout=output, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(_SAMPLING)
        assert process.returncode in (0, 1, 3), (folder / log).read_text()[-3000:]
        return time.perf_counter() - start, peak / 2**30


def compare(backend: str, blocks: int | None, folder: Path) -> None:
    for library in backend_named(backend).libraries([], False):
        os.environ["LD_LIBRARY_PATH"] = str(library.parent)
    settings = *exporters.ON_AN_NPU[backend], _FOUR_BITS[backend]
    case = exporters.export_llm(folder, False, settings, blocks)
    alone = measured(case.command, folder, "alone.log")
    forms = "--markdown", "report.md", "--html", "report.html"
    diagnose = [sys.executable, "-m", "ettap", "diagnose", *forms, *case.flags]
    watched = measured([*diagnose, "--", *case.command], folder, "watched.log")
    print((folder / "report.md").read_text().partition("\n| module")[0])
    for unit, own, ours in zip(("s", "GiB"), alone, watched, strict=True):
        print(f"{backend}: {ours:.1f} {unit}, {ours / own:.2f} times the command's {own:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=list(_FOUR_BITS))
    parser.add_argument("--blocks", type=int, help="Only the first so many.")
    parser.add_argument("--keep", type=Path, help="A folder for what each case writes.")
    options = parser.parse_args()
    be_quiet()
    for backend in options.backends:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (options.keep or Path(scratch)).absolute() / backend).mkdir(parents=True)
            compare(backend, options.blocks, folder)


if __name__ == "__main__":
    main()
