"""The process that runs programs, so that a crash in the runtime does not kill the caller.

It imports torch once, then forks for each job: every run starts from clean memory and none pays
for the start-up. A job is a folder, named on a line of standard input; the answer is a line with
the exit status. This file is run as a script and imports nothing of ettap.
"""

import contextlib
import inspect
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any, BinaryIO

import torch
from executorch.runtime import Runtime


def run_job(folder: Path) -> None:
    job = torch.load(folder / "job.pt", weights_only=True)
    os.environ.update(job["environment"])
    (folder / "stage").write_text("load")
    for library in job["libraries"]:
        torch.ops.load_library(library)
    program = Runtime.get().load_program(
        job["program"],
        enable_etdump=job["debug_buffer_size"] > 0,
        debug_buffer_size=job["debug_buffer_size"],
        data_path=job["data"],
    )
    method = program.load_method(job["method"])
    (folder / "stage").write_text("execute")
    # executorch 1.5.1 always copies the outputs.
    can_lend = "clone_outputs" in inspect.signature(method.execute).parameters
    options = {"clone_outputs": False} if can_lend else {}
    results = []
    with open(folder / "values", "wb") as values:
        for call in job["calls"]:
            start = time.perf_counter()
            outputs = method.execute(call, **options)
            seconds = time.perf_counter() - start
            results.append(([store(output, values) for output in outputs], seconds))
    if job["debug_buffer_size"]:
        program.write_etdump_result_to_file(str(folder / "etdump"), str(folder / "debug_buffer"))
    torch.save(results, folder / "results.pt")


def store(value: Any, file: BinaryIO) -> Any:
    """Write a tensor's memory, and return where and what it is. The runtime's tensors are dense."""
    if not isinstance(value, torch.Tensor):
        return value
    place = {"offset": file.tell(), "dtype": value.dtype, "shape": list(value.shape)}
    file.write(value.as_strided([value.numel()], [1]).view(torch.uint8).numpy().data)
    return {**place, "strides": list(value.stride())}


def run_logged(folder: Path) -> int:
    with open(folder / "log", "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        run_job(folder)
    except Exception as error:
        print(*traceback.format_exception_only(error), file=sys.stderr, flush=True)
        return 1
    return 0


def serve(answers: int) -> None:
    with contextlib.suppress(ImportError):
        import executorch.kernels.quantized  # noqa: F401

    for line in sys.stdin.buffer:
        folder = Path(os.fsdecode(line.rstrip(b"\n")))
        child = os.fork()
        if child == 0:
            status = 1
            try:
                status = run_logged(folder)
            finally:
                os._exit(status)
        os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    serve(int(sys.argv[1]))
