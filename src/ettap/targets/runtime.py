"""What a worker does with a program. It imports little, so that a worker starts quickly."""

import contextlib
import inspect
import io
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ettap.workers.worker import log_to


@dataclass(frozen=True)
class RunRequest:
    """A program, and the calls that a worker is to make on it."""

    program: Path
    method: str
    calls: list[list[Any]]
    data: Path | None = None
    debug_buffer_size: int = 0
    """If not 0, the run leaves the files `etdump` and `debug_buffer` in its folder."""
    timeout: float | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    """The environment that its backends need while they are loaded."""
    turns: Sequence[str] = ()
    """The method of each call, if they are not all `method`."""
    options: Mapping[str, dict[str, bool]] = field(default_factory=dict)
    """The switches of each backend's runtime."""

    def __getstate__(self) -> dict[str, Any]:
        """A plain pickle of a uint16 tensor, or of a float8 one, does not load."""
        torch.save(self.calls, saved := io.BytesIO())
        return vars(self) | {"calls": saved.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, calls=torch.load(io.BytesIO(state["calls"]), weights_only=False))


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def load_kernels() -> None:
    """Portable quantize and dequantize kernels are emitted and run only with their library."""
    with contextlib.suppress(ImportError):
        import executorch.kernels.quantized  # noqa: F401


def execute(
    job: RunRequest, libraries: Sequence[str], folder: Path, values: Path
) -> list[tuple[list[Any], float]]:
    """The outputs and the seconds of each call. Tensors go to `values`."""
    from executorch.runtime import Runtime

    log_to(folder / "log")
    (folder / "stage").write_bytes(b"load")
    for library in libraries:
        torch.ops.load_library(library)
    registry = Runtime.get().backend_registry
    for backend_id, switches in job.options.items():
        if hasattr(registry, "set_option"):  # executorch 1.5.1 has none.
            registry.set_option(backend_id, switches)
    program = Runtime.get().load_program(
        str(job.program),
        enable_etdump=job.debug_buffer_size > 0,
        debug_buffer_size=job.debug_buffer_size,
        data_path=job.data and str(job.data),
    )
    with environment(job.variables):
        method = program.load_method(job.method)
        methods = list(map(program.load_method, job.turns)) or [method] * len(job.calls)
    (folder / "stage").write_bytes(b"execute")
    # executorch 1.5.1 always copies the outputs.
    can_lend = "clone_outputs" in inspect.signature(method.execute).parameters
    options = {"clone_outputs": False} if can_lend else {}
    results = []
    with values.open("wb") as file:
        for method, call in zip(methods, job.calls, strict=True):
            start = time.perf_counter()
            outputs = method.execute(call, **options)
            seconds = time.perf_counter() - start
            results.append(([_stored(output, file) for output in outputs], seconds))
    if job.debug_buffer_size:
        program.write_etdump_result_to_file(str(folder / "etdump"), str(folder / "debug_buffer"))
    return results


def _stored(value: Any, file: BinaryIO) -> Any:
    """Write a tensor's memory, and return where and what it is. The runtime's tensors are dense."""
    if not isinstance(value, torch.Tensor):
        return value
    place = {"offset": file.tell(), "dtype": value.dtype, "shape": list(value.shape)}
    file.write(value.as_strided([value.numel()], [1]).view(torch.uint8).numpy().data)
    return {**place, "strides": list(value.stride())}
