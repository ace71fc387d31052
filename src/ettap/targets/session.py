"""A program made ready to run, on this machine or through a runner."""

import contextlib
import copy
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import schema
from torch.export import ExportedProgram

from ettap._files import StrPath, replacing, scratch
from ettap.backends import backend_for
from ettap.errors import EttapError, RunError
from ettap.etrecord.inputs import Call
from ettap.etrecord.manifest import Manifest
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import Program, emitted, fingerprint, write_pte, written_data
from ettap.targets.etdump import debug_buffer_size, read_etdump, seal
from ettap.targets.expose import expose_taps, move_values
from ettap.targets.host import CallResult, load_kernels_for, run_job, variables_for
from ettap.targets.integer_interface import IntegerInterface
from ettap.targets.layout import OutputLayout
from ettap.targets.results import Outputs
from ettap.targets.runner_session import RunnerSession
from ettap.targets.runtime import RunRequest, environment
from ettap.targets.simulated import SimulatedProgram
from ettap.targets.target import Target

_BUFFER_FULL = "debug buffer"
_LARGEST_DEBUG_BUFFER = 2**32


class Session:
    """A program laid out in a scratch folder. Each run loads it afresh."""

    def __init__(
        self,
        program: Program,
        method: str,
        target: Target,
        *,
        graph: ExportedProgram | None = None,
        data: StrPath | Sequence[StrPath] | None = None,
    ) -> None:
        """`data` is the program's .ptd.

        `graph` tells the shapes of a runner's bare bytes, and the scales of an integer interface.
        """
        self.plan = plan_of(emitted(program), method)
        self.interface = IntegerInterface.of(self.plan, graph) if graph else IntegerInterface()
        self._program, self._target, self._graph = program, target, graph
        self._layout = OutputLayout()
        self._visit: RunnerSession | None = None
        self._simulated: SimulatedProgram | None = None
        if lack := target.lack_for(self.plan):
            raise lack
        backends = {backend.backend_id for backend in target.backends_of(self.plan)}
        if not target.runner:
            load_kernels_for(self.plan)
        self.is_simulated = not backends.isdisjoint(target.simulated)

        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(scratch())
            pte = self._folder / "model.pte"
            with pte.open("wb") as file:
                write_pte(program, file)
            weights = written_data(program, self._folder, data)
            variables = {} if target.runner else variables_for(backends)
            switches = {backend_id: backend_for(backend_id).app_options for backend_id in backends}
            options = {
                i: dict.fromkeys(of, target.is_as_in_apps) for i, of in switches.items() if of
            }
            self._job = RunRequest(
                pte, method, [], weights, 0, target.timeout, variables, options=options
            )
            stack.callback(lambda: self._changed(self.plan))
            self._held = stack.pop_all()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._held.__exit__(*exception)

    def _changed(self, plan: schema.ExecutionPlan) -> None:
        if self._visit:
            self._visit.close()
        self.plan, self._simulated, self._visit = plan, None, None

    def expose(self, manifest: Manifest) -> None:
        """From now on, runs bring the observed values home as outputs."""
        self._layout = OutputLayout.of(manifest)
        self._changed(expose_taps(self._job.program, manifest))

    def move_values(self, places: Mapping[int, int], size: int) -> None:
        """From now on, these values of the plan are at these offsets in memory of their own."""
        self._changed(move_values(self._job.program, self._job.method, places, size))

    def call(self, calls: list[Call], debug_buffer_size: int = 0) -> list[Outputs]:
        given = list(map(self.interface.encoded, calls))
        job = replace(self._job, calls=given, debug_buffer_size=debug_buffer_size)
        runner = self._target.runner
        if self.is_simulated:
            self._simulated = self._simulated or SimulatedProgram(
                job, self._target.simulated, self._program
            )
            results = self._simulated.run(given, watch=bool(self._layout.taps))
        elif runner is None:
            results = run_job(job, self._folder)
        else:
            state = self._graph is None or bool(self._graph.graph_signature.buffers_to_mutate)
            self._visit = self._visit or RunnerSession(
                runner, self._job, self.plan, self._shapes_at, may_have_state=state
            )
            results = self._visit.run(given, debug_buffer_size)
        return list(map(self._sorted_out, results, calls))

    def call_in_turn(self, turns: Sequence[tuple[str, Call]]) -> list[list[Any]]:
        """Calls of any of the program's methods, in order. On this machine's runtime only."""
        names, calls = [name for name, _ in turns], [call for _, call in turns]
        plans = (plan_of(emitted(self._program), name) for name in set(names))
        variables = variables_for({each.id for plan in plans for each in plan.delegates})
        job = replace(self._job, method=names[0], calls=calls, turns=names, variables=variables)
        return [[read() for read in result.values] for result in run_job(job, self._folder)]

    def kept_loaded(self) -> Callable[[list[Call]], list[list[Any]]]:
        """For a caller that needs each output before it knows the next input. In this process."""
        from executorch.runtime import Runtime

        if self.is_simulated or self._target.runner:
            raise EttapError(
                "A model with state can be scored on your own data only by this machine's runtime. "
                "Give inputs or a prompt, and a metric."
            )
        program = Runtime.get().load_program(self._job.program, data_path=self._job.data)
        with environment(self._job.variables):
            method = program.load_method(self._job.method)

        def one(call: Call) -> list[Any]:
            outputs = method.execute(self.interface.encoded(call))
            return self.interface.decoded(copy.deepcopy(list(outputs)))

        return lambda calls: list(map(one, calls))

    def _sorted_out(self, result: CallResult, call: Call) -> Outputs:
        outputs, target = self._layout.outputs(result.values, call), self._target
        outputs[:] = self.interface.decoded(outputs)
        outputs.seconds, outputs.device = result.seconds, target.device
        outputs.half_precision = target.half_precision
        pairs = zip(self._layout.taps, result.interiors[len(outputs) :], strict=False)
        outputs.interiors = {name: interior for name, interior in pairs if interior}
        return outputs

    def dump(
        self, calls: list[Call], etdump: Path, debug_buffer: Path, manifest: Manifest | None
    ) -> list[Outputs]:
        size, runner = debug_buffer_size(self.plan, len(calls)), self._target.runner
        while True:
            try:
                results = self.call(calls, size)
                break
            except RunError as error:
                size *= 4  # How often a loop's body runs is not in the graph.
                if runner or _BUFFER_FULL not in str(error) or size > _LARGEST_DEBUG_BUFFER:
                    raise
        dump, buffer = self._folder / "etdump", self._folder / "debug_buffer"
        if runner and manifest:  # Short files are refused now, and replace nothing.
            read_etdump(dump, buffer, manifest)
        seal(buffer, etdump=dump, program_sha256=fingerprint(self._job.program), calls=calls)
        with replacing(etdump) as new_etdump, replacing(debug_buffer) as new_buffer:
            shutil.move(dump, new_etdump)
            shutil.move(buffer, new_buffer)
        return results

    def _shapes_at(self, call: Call) -> list[Sequence[int] | None]:
        if self._graph is None:
            return [None] * len(self.plan.outputs)
        return self._layout.shapes_at(self._graph, call)
