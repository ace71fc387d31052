"""The operators of a VGF file. It holds its graphs as SPIR-V, with TOSA's instruction set.

The container is FlatBuffers, and no schema of it comes with Arm's tools: fields go by number.
"""

import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ettap.backends.arm.tosa_graph import MOVES, operator_names
from ettap.backends.base import Payload, Step

_MODULES_AT, _SEQUENCE_AT = 16, 32
_MODULES, _CODE, _WORDS = 0, 4, 0
_SEGMENTS, _MODEL_OUTPUTS = 0, 2
_MODULE_INDEX, _SEGMENT_OUTPUTS, _RESOURCE = 2, 5, 1

_HEADER_WORDS = 5
_EXTENDED, _CONSTANT = 12, 43
_GRAPH, _GRAPH_INPUT, _SET_OUTPUT = 4183, 4184, 4185


@dataclass(frozen=True)
class _Table:
    """One table of a flatbuffer, read without its schema."""

    data: bytes
    at: int

    @staticmethod
    def of_section(data: bytes, entry: int) -> "_Table":
        (start,) = struct.unpack_from("<Q", data, entry)
        return _Table(data, start)._followed(start)

    def number(self, field: int) -> int:
        return self._word(at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "_Table":
        return self._followed(self._place(field))

    def tables(self, field: int) -> list["_Table"]:
        return list(map(self._followed, self._items(field)))

    def words(self, field: int) -> list[int]:
        return list(map(self._word, self._items(field)))

    def _items(self, field: int) -> range:
        start = self.table(field).at
        return range(start + 4, start + 4 + 4 * self._word(start), 4)

    def _place(self, field: int) -> int:
        """0 for a field that has its default."""
        layout = self.at - struct.unpack_from("<i", self.data, self.at)[0]
        (size,) = struct.unpack_from("<H", self.data, layout)
        offsets = struct.unpack_from(f"<{size // 2}H", self.data, layout)[2:]
        return self.at + offsets[field] if any(offsets[field : field + 1]) else 0

    def _followed(self, at: int) -> "_Table":
        return _Table(self.data, at + self._word(at))

    def _word(self, at: int) -> int:
        return int.from_bytes(self.data[at : at + 4], "little")


def payload_of(vgf: bytes) -> Payload:
    """A custom shader is a segment of its own, and has no operators to list."""
    modules = _Table.of_section(vgf, _MODULES_AT).tables(_MODULES)
    sequence = _Table.of_section(vgf, _SEQUENCE_AT)
    steps, values = list[Step](), dict[int, Hashable]()
    for index, segment in enumerate(sequence.tables(_SEGMENTS)):
        module = modules[segment.number(_MODULE_INDEX)]
        graph = _graph_of(module.table(_CODE).words(_WORDS), index)
        steps += graph.steps
        resources = (slot.number(_RESOURCE) for slot in segment.tables(_SEGMENT_OUTPUTS))
        # Outputs that share a resource are one output of the graph.
        values |= dict(zip(dict.fromkeys(resources), graph.outputs, strict=False))
    outputs = (slot.number(_RESOURCE) for slot in sequence.tables(_MODEL_OUTPUTS))
    return Payload(steps, [values.get(resource, resource) for resource in outputs])


def _graph_of(module: Sequence[int], segment: int) -> Payload:
    steps, outputs = list[Step](), dict[int, Hashable]()
    constants, computed, is_graph = dict[int, int](), set[int](), False
    for code, words in _instructions(module):
        is_graph |= code == _GRAPH
        if code == _CONSTANT:
            constants[words[1]] = words[2]
        elif code == _GRAPH_INPUT:
            computed.add(words[1])
        elif code == _SET_OUTPUT:
            outputs[constants[words[1]]] = segment, words[0]
        elif code == _EXTENDED and is_graph:
            _, result, _, number, *operands = words
            name = operator_names()[number + 1]  # The same list, without UNKNOWN.
            # Attributes are operands too, and come first.
            inputs = [(segment, n) for n in sorted(operands, key=lambda n: n not in computed)]
            steps.append(Step(name, inputs, [(segment, result)], name in MOVES))
            computed.add(result)
    return Payload(steps, [outputs[index] for index in sorted(outputs)])


def _instructions(words: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
    at = _HEADER_WORDS
    while at < len(words) and (length := words[at] >> 16):
        yield words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length
