"""Run a .pte whose backend has no runtime here: that backend's simulator takes its delegates.

A backend's own kernels, such as Cortex-M's, are computed by their references in Python.
All other instructions go to the real runtime, so portable kernels and other backends are real.
"""

import hashlib
import itertools
import math
import re
import secrets
import shutil
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from ettap.backends import Interior, backend_for, backend_of_kernel
from ettap.errors import NotSimulatedError, RunError
from ettap.etrecord.facts import LoweredProgram, facts_of
from ettap.etrecord.inputs import Call, strides_of
from ettap.etrecord.plans import expand, plan_of
from ettap.etrecord.pte import Payloads, Program
from ettap.targets import blocks
from ettap.targets.editing import edited
from ettap.targets.host import CallResult, run_job
from ettap.targets.raw import from_bytes
from ettap.targets.reference_kernels import result_of
from ettap.targets.runtime import RunRequest
from ettap.targets.tensor_file import TensorFile

_CLONE, _VIEW = "aten::clone", "executorch_prim::et_view"
_INSTRUCTION = re.compile(r"(?<=failed at instruction )(\d+:)?(\d+)")


class SimulatedProgram:
    """A loaded plan, in which the simulators of `backends` take their delegates."""

    def __init__(self, job: RunRequest, backends: Set[str], given: Program) -> None:
        """`given` is the program that the job's file was written from."""
        payloads, self._job, self._backends = Payloads(job.program), job, backends
        self.plan = plan = plan_of(payloads.program, job.method)
        self._models = {
            index: load(_readable(payloads.of(delegate), delegate.id, given, job), payloads.named)
            for index, delegate in enumerate(plan.delegates)
            if delegate.id in backends and (load := backend_for(delegate.id).simulator)
        }
        self._calls = [step.instr_args for step in plan.chains[0].instructions]
        self._blocks = {span.start: (span, block) for span, block in self._cut()}
        own = (c for c in self._calls if not self._is_real(c))
        read = {*plan.outputs, *(j for c in own for i in _arguments(c) for j in expand(plan, i))}
        stored = [
            index
            for index, value in enumerate(plan.values)
            if blocks.is_stored(value.val) and (index in read or value.val.allocation_info)
        ]
        methods = [block for _, block in self._blocks.values()]
        methods += [blocks.reading(plan, stored)] * bool(stored)
        self._real = replace(job, program=job.program.with_name("blocks.pte"))
        if methods:
            shutil.copyfile(job.program, self._real.program)
            with edited(self._real.program) as program:
                program.execution_plan = [block.method for block in methods]
        values = self._on_the_runtime(methods[-1], []) if stored else []
        self._stored = dict(zip(stored, values, strict=True))

    def _is_real(self, call: Any) -> bool:
        if isinstance(call, schema.KernelCall):
            name = self.plan.operators[call.op_index].name
            library = backend_of_kernel(name)
            return name not in (_CLONE, _VIEW) and not (
                library and library.backend_id in self._backends
            )
        return isinstance(call, schema.DelegateCall) and call.delegate_index not in self._models

    def _cut(self) -> list[tuple[range, blocks.Block]]:
        plan, calls = self.plan, self._calls
        targets = {c.destination_instruction for c in calls if isinstance(c, schema.JumpFalseCall)}
        written = [c.args[-1] for c in calls if isinstance(c, schema.KernelCall)]
        written += [c.move_to for c in calls if isinstance(c, schema.MoveCall)]
        numbers = {
            i for i in (*plan.inputs, *written) if type(plan.values[i].val) in blocks.SCALARS
        }
        spans: list[range] = []
        for index in itertools.compress(itertools.count(), map(self._is_real, calls)):
            goes_on = spans and spans[-1].stop == index and index not in targets
            spans.append(range(spans.pop().start if goes_on else index, index + 1))
        return [(span, blocks.block_of(plan, span, numbers)) for span in spans]

    def run(self, calls: Sequence[Call], *, watch: bool) -> list[CallResult]:
        """As on a program that was just loaded. With `watch`, results have their interiors."""
        memory = _Memory(self.plan)
        for index, value in self._stored.items():
            memory[index] = value
        for model in self._models.values():
            model.reset()
        path = self._job.program.with_name(f"values-{secrets.token_hex(4)}")
        path.touch()
        file, results = TensorFile(path, is_temporary=True), []
        with path.open("ab") as sink, torch.no_grad():
            for call in calls:
                for index, value in zip(self.plan.inputs, call, strict=True):
                    memory[index] = value
                interiors, position = dict[int, Interior | None](), 0
                while position < len(self._calls):
                    position = self._step(position, memory, interiors, watch)
                values = [file.appended(memory[index], sink) for index in self.plan.outputs]
                results.append(
                    CallResult(values, None, list(map(interiors.get, self.plan.outputs)))
                )
        return results

    def _step(
        self, position: int, memory: "_Memory", interiors: dict[int, Interior | None], watch: bool
    ) -> int:
        """Returns the position of the next."""
        call = self._calls[position]
        if position in self._blocks:
            span, block = self._blocks[position]
            given = [torch.as_tensor(v, dtype=_dtype(v)) for v in map(memory.get, block.values)]
            for index, value in zip(block.values, self._on_the_runtime(block, given), strict=True):
                memory[index] = value
            return span.stop
        if isinstance(call, schema.DelegateCall):
            model = self._models[call.delegate_index]
            inputs, outputs = call.args[: model.input_count], call.args[model.input_count :]
            given = list(map(memory.get, inputs))
            if not all(isinstance(value, Tensor) for value in given):
                raise RunError("A delegate is given a number, and it takes only tensors.")
            if len(results := model.run([x.clone() for x in given], watch=watch)) != len(outputs):
                raise RunError(f"A delegate has {len(results)} outputs for {len(outputs)} tensors.")
            for index, (result, interiors[index]) in zip(outputs, results, strict=True):
                memory[index] = memory.shaped(index, result) if type(result) is bytes else result
        elif isinstance(call, schema.JumpFalseCall):
            if not torch.as_tensor(memory[call.cond_value_index]).all():
                return int(call.destination_instruction)
        elif isinstance(call, schema.MoveCall):
            memory.loose[call.move_to] = memory[call.move_from]
        elif isinstance(call, schema.KernelCall):
            source, target = call.args[0], call.args[-1]
            if (name := self.plan.operators[call.op_index].name) not in (_VIEW, _CLONE):
                memory[target] = result_of(self.plan, call, memory.get)
            elif name == _VIEW:
                sizes = self.plan.values[call.args[1]].val.items
                memory.loose[target] = memory[source].reshape(list(map(memory.get, sizes)))
            else:
                memory[target], interiors[target] = memory[source].clone(), interiors.get(source)
        return position + 1

    def _on_the_runtime(self, block: blocks.Block, inputs: list[Tensor]) -> list[Any]:
        job = replace(self._real, method=block.method.name, calls=[[x.clone() for x in inputs]])
        try:
            (result,) = run_job(job, job.program.parent)
        except RunError as error:
            texts = (
                _INSTRUCTION.sub(lambda m: f"{m[1] or ''}{int(m[2]) + block.shift}", text)
                for text in (str(error), error.said)
            )
            raise RunError(next(texts), error.stage, next(texts)) from error
        return [read() for read in result.values]


def _readable(payload: bytes, backend_id: str, given: Program, job: RunRequest) -> bytes:
    """The payload; or what it was compiled from, which only its lowering can tell."""
    backend = backend_for(backend_id)
    if backend.compiled_from is None:
        return payload
    if not isinstance(given, LoweredProgram):
        raise NotSimulatedError(f"a .pte for {backend.title} without the lowering that made it")
    return facts_of(given, job.method).compiled_from[hashlib.sha256(payload).hexdigest()]


def _arguments(call: Any) -> Sequence[int]:
    return [call.move_from] if isinstance(call, schema.MoveCall) else getattr(call, "args", ())


def _dtype(value: Any) -> torch.dtype | None:
    return torch.float64 if isinstance(value, float) else None


class _Memory:
    """The plan's values. Planned tensors share arenas, as they do in the runtime."""

    def __init__(self, plan: schema.ExecutionPlan) -> None:
        self._plan = plan
        self._arenas = [torch.zeros(n, dtype=torch.uint8) for n in plan.non_const_buffer_sizes]
        self._shapes: dict[int, Sequence[int]] = {}
        self.loose: dict[int, Any] = {}

    def get(self, index: int) -> Any:
        value = self._plan.values[index].val
        if index in self.loose or not isinstance(value, schema.Tensor):
            return self.loose.get(index, next(iter(vars(value).values()), None))
        shape, dtype = self._shapes.get(index, value.sizes), get_scalar_type(value.scalar_type)
        if (place := value.allocation_info) is None:
            flat = torch.zeros(math.prod(shape), dtype=dtype)
        else:
            size = math.prod(shape) * dtype.itemsize
            flat = self._arenas[place.memory_id][place.memory_offset :][:size].view(dtype)
        return flat.as_strided(tuple(shape), strides_of(shape, value.dim_order))

    __getitem__ = get

    def shaped(self, index: int, data: bytes) -> Tensor:
        """What the tensor holds once `data` is copied over its memory."""
        like: Tensor = self.get(index)
        if len(data) != like.nbytes:
            raise RunError(f"A result has {len(data)} bytes, and its tensor {like.nbytes}.")
        return from_bytes(data, like.dtype, like.shape, like.dim_order(), "A result")

    def __setitem__(self, index: int, given: Any) -> None:
        value = self._plan.values[index].val
        if not isinstance(value, schema.Tensor):
            self.loose[index] = given
            return
        given = given if value.sizes or given.numel() != 1 else given.reshape(())
        is_static = value.shape_dynamism == schema.TensorShapeDynamism.STATIC
        fits = given.dim() == len(value.sizes) and given.numel() <= math.prod(value.sizes)
        if not fits or (is_static and list(given.shape) != list(value.sizes)):
            raise RunError(
                f"A result has the shape {list(given.shape)}, and its tensor cannot be resized to "
                f"that from {list(value.sizes)}."
            )
        self.loose.pop(index, None)
        self._shapes[index] = given.shape
        target = self.get(index)
        target.copy_(given)
        if value.allocation_info is None:
            self.loose[index] = target
