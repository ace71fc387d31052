"""The operators that a program's delegates were compiled to."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ettap.backends import Backend, Payload, backend_for
from ettap.passes.graph.nodes import is_delegate_call
from ettap.passes.snapshot import lowered_module


def payloads_of(
    program: ExecutorchProgramManager, method: str, is_wanted: Callable[[Backend], bool]
) -> list[Payload]:
    """Of the backends that can read theirs."""
    calls = filter(is_delegate_call, program.exported_program(method).graph.nodes)
    modules: list[Any] = list(map(lowered_module, calls))
    backends = ((backend_for(module.backend_id), module) for module in modules)
    return [b.read_payload(module) for b, module in backends if b.read_payload and is_wanted(b)]


def changed_operators(before: Iterable[Payload], after: Iterable[Payload]) -> str:
    """Such as "adds 2 mul, drops 1 rms_norm"; empty if they compute with the same operators."""
    old, new = (Counter(name for p in side for name in p.operators()) for side in (before, after))
    changes = (("adds", new - old), ("drops", old - new))
    return ", ".join(f"{verb} {n} {name}" for verb, ops in changes for name, n in ops.items())
