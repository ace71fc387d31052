"""Does `fix` mend each faulty model, and is its repro small and true?

The lines that `fix` prints are pasted into a lowering script that knows nothing else of it.
"""

import argparse
import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

import ettap
from benchmarks.meter import lowered, warm_up
from ettap.eager.metrics import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help="files with build() and CULPRIT")
    files = parser.parse_args().cases
    warm_up()
    for file in files:
        case = runpy.run_path(str(file))
        model, inputs = case["build"]()
        fix = ettap.fix(model, inputs)
        script: dict[str, Any] = {"partitioner": XnnpackPartitioner()}
        exec(fix.code, script)
        program = lowered(torch.export.export(model, inputs), script["partitioner"])
        error = compare(reference=model(*inputs).detach(), actual=ettap.run(program, inputs)[0])
        with tempfile.TemporaryDirectory() as folder:
            repro = ettap.repro(model, inputs, folder)
        print(
            f"{file.stem:32} verified {fix.verified}, only the culprit "
            f"{fix.modules == (case['CULPRIT'],)}, {len(fix.nodes)} node(s) off, "
            f"{error.sqnr:.0f} dB; repro of {len(repro.ops)} node(s), fails alone {repro.verified}",
            flush=True,
        )


if __name__ == "__main__":
    main()
