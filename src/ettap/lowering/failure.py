"""An exception in lowering as a `StageError`, with the place that its frames give away."""

import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from executorch.exir.backend import backend_api
from executorch.exir.backend.backend_details import BackendDetails
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.errors import ErrorSite, NodeAtHand, StageError, first_line, innermost
from ettap.passes.graph.nodes import is_call, module_of, op_name, source_ops
from ettap.passes.snapshot import mark_of

Value = TypeVar("Value")
_LONGEST_MESSAGE = 2000


def does_not_lower(error: BaseException) -> StageError:
    cause = innermost(error)
    said = f"{type(cause).__name__}: {str(cause).strip()[:_LONGEST_MESSAGE]}"
    failed = StageError(f"The model does not lower ({first_line(error)}).", "lowering", said)
    frames = _frames_of(error)
    start = next((i + 1 for i, frame in enumerate(frames) if _calls_a_backend(frame)), len(frames))
    nodes = (
        NodeAtHand(name_of(node), module_of(node), (op_name(node), *source_ops(node)), is_inside)
        for is_inside, some in ((True, frames[start:]), (False, frames[:start]))
        for node in _nodes_at_hand(some)
    )
    partition = tuple(partition_in(frames[start:]))
    failed.site = ErrorSite(start < len(frames), partition, tuple(dict.fromkeys(nodes)))
    return failed


def name_of(node: Node) -> str:
    """As it was before partitioning. A backend's passes rename nodes, but keep their marks."""
    return mark.name if (mark := mark_of(node)) else node.name


def _frames_of(error: BaseException | None) -> list[FrameType]:
    """Outermost first, through the errors that it wraps."""
    if error is None:
        return []
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return own + _frames_of(error.__cause__)


def _held(frames: Sequence[FrameType], kind: type[Value]) -> Iterator[Value]:
    """The frames' variables of this type."""
    return (value for f in frames for value in f.f_locals.values() if isinstance(value, kind))


def _calls_a_backend(frame: FrameType) -> bool:
    return frame.f_globals is vars(backend_api) and any(
        issubclass(each, BackendDetails) for each in _held([frame], type)
    )


def partition_in(frames: Sequence[FrameType]) -> list[str]:
    """The operators of the partition that a backend's frames are working on."""
    program = next(_held(frames, ExportedProgram), None)
    return list(map(name_of, filter(is_call, program.graph.nodes))) if program else []


def _nodes_at_hand(frames: Sequence[FrameType]) -> Iterator[Node]:
    """The likeliest first: a pass calls its subject `node`, and looks at that one's inputs."""
    for frame in reversed(frames):
        own: Any = frame.f_locals.get("node")
        others = {node for node in _held([frame], Node) if is_call(node)}
        yield from [own] if isinstance(own, Node) and is_call(own) else []
        yield from sorted(others, key=lambda n: sum(m in others for m in n.users))
