"""Run a .pte through a runner. Where that cannot make the calls, its copy of the program can."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from ettap.backends import backend_for
from ettap.errors import EttapError, NoRuntimeError, RunError, Stage
from ettap.etrecord.inputs import Call, slots_of_plan
from ettap.etrecord.plans import byte_size, plan_of
from ettap.etrecord.pte import emitted
from ettap.targets import runner_protocols as dialects
from ettap.targets.editing import edited
from ettap.targets.host import CallResult, runtime_libraries
from ettap.targets.raw import from_bytes, to_bytes
from ettap.targets.runner_protocols import Input, Launch, RunOrder, Shape
from ettap.targets.runners import Runner, Start
from ettap.targets.runtime import RunRequest
from ettap.targets.tensor_file import TensorFile
from ettap.targets.unrolled import Shapes, unrolled
from ettap.workers.pool import last_lines, last_words

DEFAULT_TIMEOUT = 600.0
_NO_BACKEND = re.compile(r"Backend (\w+) is not (?:registered|available)")
_DUMP = ("etdump", "debug_buffer")


class RunnerSession:
    """One program with one runner. A phone is sent it again only if it had to be changed."""

    def __init__(
        self,
        runner: Runner,
        job: RunRequest,
        plan: schema.ExecutionPlan,
        shapes_at: Callable[[Call], Shapes],
        *,
        may_have_state: bool,
    ) -> None:
        self._runner, self._dialect, self._job, self._plan = runner, runner.dialect, job, plan
        self._shapes_at, self._may_have_state = shapes_at, may_have_state
        self._folder = job.program.parent / "runner"
        self._held, self._form = contextlib.ExitStack(), object()
        self._start: Start

    def close(self) -> None:
        self._held.close()

    def run(self, calls: list[Call], debug_buffer_size: int) -> list[CallResult]:
        """An ETDump is left beside the program."""
        inputs, outputs = [_inputs(call, self._plan) for call in calls], self._outputs(calls[0])
        if self._dialect.takes(inputs, outputs):
            values = self._as_they_are(calls, inputs, debug_buffer_size)
        elif debug_buffer_size:
            raise EttapError(
                "This runner cannot write one ETDump of these calls. Bring the taps home as "
                "outputs, or use ettap_runner."
            )
        elif self._may_have_state or not self._dialect.takes(inputs[:1], outputs):
            values = self._in_one(calls, inputs[0])
        else:
            pairs = zip(calls, inputs, strict=True)
            values = (next(self._as_they_are([call], [own], 0)) for call, own in pairs)
        path = self._job.program.with_name(f"values-{secrets.token_hex(4)}")
        with path.open("wb") as sink:
            file = TensorFile(path, is_temporary=True)
            return [CallResult([file.appended(value, sink) for value in call]) for call in values]

    def _outputs(self, call: Call) -> list[Shape | None]:
        values = (self._plan.values[index].val for index in self._plan.outputs)
        return [
            tuple(value.sizes if shape is None else shape)
            if isinstance(value, schema.Tensor)
            else None
            for value, shape in zip(values, self._shapes_at(call), strict=True)
        ]

    def _as_they_are(
        self, calls: list[Call], inputs: list[list[Input]], dump_size: int
    ) -> Iterator[Iterator[Any]]:
        dialect = self._dialect
        sizes = [item.value for item in inputs[0]] if dialect.fixes_sizes else None
        has_last = dialect.needs_a_last_output(len(calls))
        self._lay_out((sizes, has_last), partial(self._fitted, sizes, has_last))
        launch = self._started(inputs, self._outputs(calls[0]), dump_size)
        for name in _DUMP if dump_size else ():
            self._written(f"{launch.dump}/{name}").replace(self._job.program.with_name(name))
        told = None
        if launch.results:
            told = map(dialects.read_result, self._written(launch.results).read_text().splitlines())

        def read(call: Call, number: int) -> Iterator[Any]:
            for position, shape in enumerate(self._outputs(call) if launch.output else ()):
                found = next(told, shape) if told else shape
                if shape is not None:
                    yield self._tensor(launch, (number, position), position, found)
                else:
                    yield found if told else self._constant(call, position)

        return (read(call, number) for number, call in enumerate(calls))

    def _fitted(self, sizes: Sequence[Any] | None, has_last_output: bool, to: Path) -> None:
        """With no other method, so that a runner which is told none cannot take the wrong one."""
        inputs = [self._plan.values[index].val for index in self._plan.inputs]
        pairs = enumerate(zip(inputs, sizes or (), strict=False))
        smaller = {i: s for i, (x, s) in pairs if isinstance(s, tuple) and s != tuple(x.sizes)}
        if not (smaller or has_last_output or emitted(self._job.program).execution_plan[1:]):
            _share(self._job.program, to)
            return
        with edited(self._job.program, to) as program:
            program.execution_plan = [plan := plan_of(program, self._job.method)]
            for position, shape in smaller.items():
                plan.values[plan.inputs[position]].val.sizes = list(shape)
            if has_last_output:
                _add_a_last_output(plan)

    def _in_one(self, calls: list[Call], first: list[Input]) -> Iterator[Iterator[Any]]:
        def write(to: Path) -> None:
            known = list(map(self._shapes_at, calls))
            job = self._job
            with unrolled(job.program, to, job.method, calls, known, keeps_inputs=True) as edit:
                if self._dialect.needs_a_last_output(1):
                    _add_a_last_output(edit.plan)

        self._lay_out(list(map(id, calls)), write)
        self._calls = calls  # Their ids must not be used again.
        shapes = list(map(self._outputs, calls))
        tensors = [item for item in first if isinstance(item.value, tuple)]
        flat = [shape for call in shapes for shape in call if shape is not None]
        launch, places = self._started([tensors], flat, 0), iter(range(len(flat)))

        def read(call: Call, own: list[Shape | None]) -> Iterator[Any]:
            for position, shape in enumerate(own):
                if shape is None:
                    yield self._constant(call, position)
                else:
                    yield self._tensor(launch, (0, next(places)), position, shape)

        return map(read, calls, shapes)

    def _lay_out(self, form: object, write: Callable[[Path], None]) -> None:
        if form == self._form:
            return
        self.close()
        self._form = object()
        self._folder.mkdir(exist_ok=True)
        (self._folder / dialects.PROGRAM).unlink(missing_ok=True)
        write(self._folder / dialects.PROGRAM)
        if self._job.data and not (self._folder / dialects.DATA).exists():
            _share(self._job.data, self._folder / dialects.DATA)
        is_android = self._runner.phone is not None
        needed = {
            library
            for delegate in self._plan.delegates
            for library in backend_for(delegate.id).libraries(delegate.compile_specs, is_android)
        }
        self._start = self._held.enter_context(
            self._runner.working_on(self._folder, sorted(needed))
        )
        self._form = form

    def _started(
        self, calls: list[list[Input]], outputs: Sequence[Shape | None], dump_size: int
    ) -> Launch:
        folder, job = self._folder, self._job
        for stale in (*folder.glob("output-*.bin"), *(folder / n for n in (*_DUMP, "ended"))):
            stale.unlink(missing_ok=True)
        for name in (dialects.INPUTS, dialects.OUTPUTS):
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir()
        libraries = [] if self._runner.phone or self._runner.core else runtime_libraries()
        order = RunOrder(job.method, calls, outputs, bool(job.data), dump_size, libraries)
        launch = self._dialect.launch(order, folder)
        what = self._start(launch, DEFAULT_TIMEOUT if job.timeout is None else job.timeout)
        if what is None:
            return launch
        said = last_lines(folder / "log")
        message = f"The runner {what}.{last_words(folder / 'log')}"
        if missing := _NO_BACKEND.search("\n".join(said)):
            title = backend_for(missing[1]).title
            raise NoRuntimeError(f"{message}\nIt lacks {title}. Build it with that backend.")
        if job.data and not {"data", "folder"} & getattr(self._dialect, "fields", {"data"}):
            raise EttapError(f"{message}\nThis program has a .ptd. Add --data_path {{data}}.")
        is_loading = launch.results and not (folder / launch.results).exists()
        stage: Stage = "load" if is_loading else "execute"
        raise RunError(message, stage)

    def _written(self, name: str) -> Path:
        if not (path := self._folder / name).is_file():
            raise RunError(
                f"The runner ended without writing {path.name}. It must leave that file at the "
                "path that it is given; output i goes to {output}-i.bin."
                f"{last_words(self._folder / 'log')}"
            )
        return path

    def _tensor(self, launch: Launch, at: tuple[int, int], position: int, shape: Any) -> Tensor:
        assert launch.output is not None
        path = self._written(launch.output(*at))
        value = self._plan.values[self._plan.outputs[position]].val
        dtype, what = get_scalar_type(value.scalar_type), f"The runner's {path.name}"
        return from_bytes(path.read_bytes(), dtype, shape, value.dim_order, what)

    def _constant(self, call: Call, position: int) -> Any:
        return constant_output(self._plan, position, self._shapes_at(call))


def constant_output(plan: schema.ExecutionPlan, position: int, shapes: Shapes) -> Any:
    """Where only tensors come back. The plan knows a constant; None stands for any other."""
    value = plan.values[plan.outputs[position]].val
    return next(iter(vars(value).values()), None) if shapes[position] is None else None


def _inputs(call: Call, plan: schema.ExecutionPlan) -> list[Input]:
    return [
        Input(partial(to_bytes, x, slot.dim_order), tuple(x.shape) if slot.dtype else x)
        for x, slot in zip(call, slots_of_plan(plan), strict=True)
    ]


def _add_a_last_output(plan: schema.ExecutionPlan) -> None:
    tensors = (i for i in plan.outputs if isinstance(plan.values[i].val, schema.Tensor))
    plan.outputs = [*plan.outputs, min(tensors, key=lambda i: byte_size(plan.values[i].val))]


def _share(file: Path, to: Path) -> None:
    try:
        os.link(file, to)
    except OSError:
        shutil.copyfile(file, to)
