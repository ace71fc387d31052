"""What an error gives away: where it arose, and which node it is about. None of it is proof."""

import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

from executorch.exir.backend import backend_api
from executorch.exir.backend.backend_details import BackendDetails
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.errors import StageError
from ettap.jobs.builder import Builder
from ettap.passes.graph.nodes import is_call, op_name
from ettap.passes.snapshot import mark_of
from ettap.search.outcome import Outcome

Value = TypeVar("Value")

_INSTRUCTION = re.compile(
    r"(?:KernelCall|CALL_DELEGATE execute) failed at instruction (?:\d+:)?(\d+)"
)
_HANDLE = re.compile(r"\b(?:node|debug.handle)[ :=#]+(\d+)\b", re.IGNORECASE)
_EXCEPTION = re.compile(r"\w+:")


def name_of(node: Node) -> str:
    """As it was before partitioning. A backend's passes rename nodes, but keep their marks."""
    return mark.name if (mark := mark_of(node)) else node.name


def frames_of(error: BaseException | None) -> list[FrameType]:
    """Outermost first, through the errors that it wraps."""
    if error is None:
        return []
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return own + frames_of(error.__cause__)


def held(frames: Sequence[FrameType], kind: type[Value]) -> Iterator[Value]:
    """The frames' variables of this type."""
    return (value for f in frames for value in f.f_locals.values() if isinstance(value, kind))


def backends_frames(error: BaseException) -> list[FrameType]:
    """Those of a backend that was compiling a partition. There are none if it arose elsewhere."""
    frames = frames_of(error)
    callers = (i for i, frame in enumerate(frames) if _calls_a_backend(frame))
    return frames[next(callers, len(frames)) + 1 :]


def _calls_a_backend(frame: FrameType) -> bool:
    return frame.f_globals is vars(backend_api) and any(
        issubclass(each, BackendDetails) for each in held([frame], type)
    )


def builder_of(error: StageError) -> Builder | None:
    """Of the diagnosis that met the error. None if it was met elsewhere."""
    return next(held(frames_of(error), Builder), None)


def partition_in(frames: Sequence[FrameType]) -> list[str]:
    """The operators of the partition that a backend's frames are working on."""
    program = next(held(frames, ExportedProgram), None)
    return list(map(name_of, filter(is_call, program.graph.nodes))) if program else []


def nodes_at_hand(frames: Sequence[FrameType]) -> Iterator[Node]:
    """The likeliest first: a pass calls its subject `node`, and looks at that one's inputs."""
    for frame in reversed(frames):
        own: Any = frame.f_locals.get("node")
        others = {node for node in held([frame], Node) if is_call(node)}
        yield from [own] if isinstance(own, Node) and is_call(own) else []
        yield from sorted(others, key=lambda n: sum(m in others for m in n.users))


def nodes_named(said: str, nodes: Sequence[Node], handles: Mapping[str, int]) -> Iterator[Node]:
    """Those whose name or debug handle is in the text, and then those whose operator is.

    Of several the last comes first, since a message names a node's inputs and not its users.
    """
    words, numbers = set(re.findall(r"\w+", said)), set(map(int, _HANDLE.findall(said)))
    yield from (n for n in reversed(nodes) if n.name in words or handles.get(n.name) in numbers)
    yield from with_named_operator(said, nodes)


def with_named_operator(said: str, nodes: Sequence[Node]) -> Iterator[Node]:
    """Each node whose operator is in the text, and is that of no other."""
    words = {word.strip("_").lower() for word in re.findall(r"\w+", said)}
    for operator in dict.fromkeys(map(op_name, reversed(nodes))):
        if operator.strip("_") in words:
            having = [node for node in nodes if op_name(node) == operator]
            yield from having if len(having) == 1 else ()


def failed_instruction(said: str) -> int | None:
    return int(found[1]) if (found := _INSTRUCTION.search(said)) else None


def is_silent(error: StageError) -> bool:
    """Whether it tells nothing of its place, as a segfault, a hang and a failure to load do."""
    if error.stage == "lowering":
        return not _EXCEPTION.match(error.said)
    return failed_instruction(error.said) is None


def is_alike(outcome: Outcome, failed: StageError) -> bool:
    """An exception begins with what it is, and the runtime's log ends with that."""
    if outcome.kind != failed.stage:
        return False
    if failed.stage == "lowering" and is_silent(failed):
        return outcome.is_fatal
    line = 0 if failed.stage == "lowering" else -1
    ours, theirs = (
        Outcome(failed.stage, said.split("\n")[line]) for said in (outcome.message, failed.said)
    )
    return ours.gist == theirs.gist
