"""What an error gives away: where it arose, and which node it is about. None of it is proof."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Node

from ettap.errors import StageError
from ettap.passes.graph.nodes import op_name
from ettap.search.outcome import Outcome

_INSTRUCTION = re.compile(
    r"(?:KernelCall|CALL_DELEGATE execute) failed at instruction (?:\d+:)?(\d+)"
)
_HANDLE = re.compile(r"\b(?:node|debug.handle)[ :=#]+(\d+)\b", re.IGNORECASE)
_EXCEPTION = re.compile(r"\w+:")


def nodes_in_the_backend(error: StageError) -> list[str]:
    """Those that a backend was busy with as it raised the error, the likeliest first."""
    return [node.name for node in (error.site.nodes if error.site else ()) if node.is_in_a_backend]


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
