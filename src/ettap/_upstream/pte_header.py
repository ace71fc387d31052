"""Read and write the part of a .pte that comes before its segments, which hold the weights.

ExecuTorch has no public reader or writer of a .pte, and its private pair holds the weights in
memory twice.
"""

import os
from typing import BinaryIO

from executorch.exir import schema
from executorch.exir._serialize._flatbuffer_program import (
    _flatbuffer_to_program,
    _program_to_flatbuffer,
)
from executorch.exir._serialize._program import (
    _ExtendedHeader,
    _get_extended_header,
    _insert_flatbuffer_header,
)

from ettap._upstream import SEGMENT_ALIGNMENT

__all__ = ["pte_head", "read_pte_head"]


def read_pte_head(file: BinaryIO) -> schema.Program:
    """A .pte without its segments. Leaves `file` at the first of those."""
    header = _get_extended_header(file.read(_ExtendedHeader.NUM_HEAD_BYTES))
    file.seek(0)
    program = _flatbuffer_to_program(file.read(header.program_size if header else -1))
    if header and header.segment_base_offset:
        needed = header.segment_base_offset + header.segment_data_size
        if file.seek(0, os.SEEK_END) < needed:
            raise ValueError("it is cut short")
        file.seek(header.segment_base_offset)
    return program


def pte_head(program: schema.Program, segment_bytes: int) -> bytes:
    """What goes before the segments in a .pte."""
    body = _program_to_flatbuffer(program)
    room = -(-_ExtendedHeader.EXPECTED_LENGTH // body.max_alignment) * body.max_alignment
    size = room + len(body.data)
    base = -(-size // SEGMENT_ALIGNMENT) * SEGMENT_ALIGNMENT
    header = _ExtendedHeader(size, base, segment_bytes).to_bytes().ljust(room, b"\0")
    return bytes(_insert_flatbuffer_header(body.data, "ET..", header).ljust(base, b"\0"))
