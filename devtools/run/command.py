"""Run a .pte through the user's own command: an executor_runner, or a script around adb or ssh."""

import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ettap._processes import cause_of_death, line_of, status_of, words_of
from ettap.devtools.isolate.pool import last_words
from ettap.devtools.record.inputs import Call, slots_of_plan
from ettap.devtools.run.host import Result
from ettap.devtools.run.raw import from_bytes, to_bytes
from ettap.devtools.run.runtime import Request
from ettap.errors import EttapError, RunError

Template = str | Sequence[str]
ShapesAt = Callable[[Call], list[Sequence[int] | None]]
"""The shape of each output for these inputs, where it is known."""

DEFAULT_TIMEOUT = 600.0
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")
_FIELDS = (
    *("pte", "inputs", "output", "method", "data", "folder"),
    *("etdump", "debug_buffer", "debug_buffer_size"),
)
_EXAMPLE = "executor_runner --model_path {pte} --inputs {inputs} --output_file {output}"


class Command:
    """A command template. It is split into words and given to no shell, so paths stay text."""

    def __init__(self, template: Template) -> None:
        try:
            self._words = (
                words_of(template) if isinstance(template, str) else list(map(str, template))
            )
        except (ValueError, TypeError) as error:
            raise EttapError(
                f"The runner is no command ({error}). For example: {_EXAMPLE}"
            ) from error
        self._fields = {field for word in self._words for field in _FIELD.findall(word)}
        if unknown := self._fields.difference(_FIELDS):
            raise EttapError(
                f"The runner has the unknown field {{{min(unknown)}}}. The fields are: "
                f"{', '.join(_FIELDS)}."
            )
        if not self._fields & {"pte", "folder"}:
            raise EttapError(f"The runner needs {{pte}} or {{folder}}. For example: {_EXAMPLE}")
        if shutil.which(self._words[0]) is None:
            raise EttapError(f"The runner {self._words[0]!r} is not found, or is not executable.")

    def __repr__(self) -> str:
        return line_of(self._words)

    def run(
        self, job: Request, folder: Path, plan: schema.ExecutionPlan, shapes_at: ShapesAt
    ) -> list[Result]:
        """The outputs of each call. The command is started once for each."""
        needed = {"etdump", "debug_buffer"} if job.debug_buffer_size else {"output"}
        if not needed <= self._fields and "folder" not in self._fields:
            fields = " and ".join(f"{{{field}}}" for field in sorted(needed))
            raise EttapError(
                f"This run needs a runner with {fields}. With one that has no debug buffer, bring "
                "the taps home as outputs."
            )
        if job.debug_buffer_size and len(job.calls) > 1:
            raise EttapError(
                "A runner writes the ETDump of one call. Bring the taps home as outputs."
            )
        results = []
        for call in job.calls:
            self._call(job, folder, plan, call)
            for name in ("etdump", "debug_buffer") if job.debug_buffer_size else ():
                _written(folder / name, folder)
            wants_outputs = not job.debug_buffer_size or "output" in self._fields
            outputs = _read_outputs(folder, plan, shapes_at(call)) if wants_outputs else []
            results.append(Result([partial(outputs.__getitem__, i) for i in range(len(outputs))]))
        return results

    def _call(self, job: Request, folder: Path, plan: schema.ExecutionPlan, call: Call) -> None:
        for stale in (*folder.glob("output-*.bin"), folder / "etdump", folder / "debug_buffer"):
            stale.unlink(missing_ok=True)
        inputs = [folder / f"input-{index}.bin" for index in range(len(call))]
        for path, value, slot in zip(inputs, call, slots_of_plan(plan), strict=True):
            path.write_bytes(to_bytes(value, slot.dim_order))
        values = {name: folder / name for name in ("output", "etdump", "debug_buffer")} | {
            "pte": job.program,
            "inputs": ",".join(map(str, inputs)),
            "method": job.method,
            "data": job.data or "",
            "folder": folder,
            "debug_buffer_size": job.debug_buffer_size,
        }
        words = [_FIELD.sub(lambda field: str(values[field[1]]), word) for word in self._words]
        timeout = DEFAULT_TIMEOUT if job.timeout is None else job.timeout
        try:
            status = status_of(words, folder / "log", timeout)
        except OSError as error:
            raise RunError(
                f"The runner {words[0]!r} could not be started: {error.strerror}."
            ) from error
        if status is None:
            what = f"did not finish within {timeout:g} s, and was stopped; raise the timeout"
        elif cause := cause_of_death(status):
            what = f"was killed by {cause}"
        elif status:
            what = f"failed with exit code {status}"
        else:
            return
        raise RunError(f"The runner {what}.{last_words(folder / 'log')}")


def _written(path: Path, folder: Path) -> Path:
    if not path.is_file():
        raise RunError(
            f"The runner ended without writing {path.name}. It must leave that file at the path "
            f"that it is given; output i goes to {{output}}-i.bin.{last_words(folder / 'log')}"
        )
    return path


def _read_outputs(
    folder: Path, plan: schema.ExecutionPlan, shapes: list[Sequence[int] | None]
) -> list[Any]:
    outputs: list[Any] = []
    for position, (index, shape) in enumerate(zip(plan.outputs, shapes, strict=True)):
        value = plan.values[index].val
        if isinstance(value, schema.Tensor):
            path = _written(folder / f"output-{position}.bin", folder)
            dtype, what = get_scalar_type(value.scalar_type), f"The runner's {path.name}"
            sizes = value.sizes if shape is None else shape
            outputs.append(from_bytes(path.read_bytes(), dtype, sizes, value.dim_order, what))
        else:  # Runners write tensors only. The plan knows a constant; None stands for any other.
            outputs.append(next(iter(vars(value).values()), None) if shape is None else None)
    return outputs
