"""The operators of a VGF file. It holds its graphs as SPIR-V, with TOSA's instruction set."""

import struct
from collections.abc import Hashable, Iterator, Sequence

from ettap.backends.arm.tosa_graph import MOVES, operator_names
from ettap.backends.base import Payload, Step

_MAGIC = struct.pack("<I", 0x07230203)
_HEADER_WORDS = 5
_EXTENDED, _CONSTANT = 12, 43
_GRAPH, _GRAPH_INPUT, _SET_OUTPUT, _GRAPH_END = 4183, 4184, 4185, 4186

Instruction = tuple[int, Sequence[int]]


def payload_of(vgf: bytes) -> Payload:
    """A custom shader cuts a file into several modules, and then its outputs are not known."""
    steps, outputs = list[Step](), dict[int, Hashable]()
    modules = list(filter(None, _modules(vgf)))
    for graph, module in enumerate(modules):
        computed, is_inside = set[int](), False
        constants = {words[1]: words[2] for code, words in module if code == _CONSTANT}
        for code, words in module:
            is_inside = code == _GRAPH or (is_inside and code != _GRAPH_END)
            if is_inside and code == _GRAPH_INPUT:
                computed.add(words[1])
            elif is_inside and code == _SET_OUTPUT:
                outputs[constants[words[1]]] = graph, words[0]
            elif is_inside and code == _EXTENDED:
                _, result, _, number, *operands = words
                name = operator_names()[number + 1]  # The same list, without UNKNOWN.
                # Attributes are operands too, and come first.
                inputs = [(graph, n) for n in sorted(operands, key=lambda n: n not in computed)]
                steps.append(Step(name, inputs, [(graph, result)], name in MOVES))
                computed.add(result)
    return Payload(steps, [outputs[index] for index in sorted(outputs) if len(modules) == 1])


def _modules(vgf: bytes) -> Iterator[list[Instruction]]:
    """No schema of the container is published for Python. Each module follows its word count."""
    start = 0
    while (start := vgf.find(_MAGIC, start + 4)) > 0:
        (count,) = struct.unpack_from("<I", vgf, start - 4)
        if start % 4 == 0 and start + 4 * count <= len(vgf):
            yield _instructions(struct.unpack_from(f"<{count}I", vgf, start))


def _instructions(words: Sequence[int]) -> list[Instruction]:
    """Empty unless they fill the words exactly: weights may hold the magic number by chance."""
    found, at = list[Instruction](), _HEADER_WORDS
    while at < len(words) and (length := words[at] >> 16):
        found.append((words[at] & 0xFFFF, words[at + 1 : at + length]))
        at += length
    return found if at == len(words) else []
