"""Tensors that stay in a file, and are read anew at each use."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")
Reader = Callable[[], Tensor]


class LazyTensors(Mapping[Key, Tensor]):
    """Holds no tensor, so each is gone as soon as its user drops it."""

    def __init__(self, readers: Mapping[Key, Reader]) -> None:
        self._readers = readers

    def __getitem__(self, key: Key) -> Tensor:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[Key]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class TensorFile:
    """Keeps its file open while a reader is left, so the name may be removed or used again."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def last_bytes(self, count: int) -> bytes:
        return os.pread(self._descriptor, count, max(0, self.size - count))

    def appended(self, value: Any, sink: BinaryIO) -> Callable[[], Any]:
        """Write a dense tensor to `sink`, which is this file. Any other value is kept as it is."""
        if not isinstance(value, Tensor):
            return lambda: value
        offset = sink.tell()
        sink.write(value.as_strided([value.numel()], [1]).view(torch.uint8).numpy().data)
        sink.flush()
        return self.reader(offset, value.dtype, value.shape, value.stride())

    def reader(
        self, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> Reader:
        """For a dense tensor at `offset`."""

        def read() -> Tensor:
            flat = torch.empty(math.prod(shape), dtype=dtype)
            left, position = flat.view(torch.uint8).numpy().data, offset
            while left:
                if not (count := os.preadv(self._descriptor, [left], position)):
                    raise OSError("A file of tensors was cut short while it was being read.")
                left, position = left[count:], position + count
            return flat.as_strided(tuple(shape), tuple(strides))

        return read
