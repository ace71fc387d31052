"""Tensors that stay in a file, and are read anew at each use."""

import io
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")
Reader = Callable[[], Tensor]


class LazyTensors(Mapping[Key, Tensor]):
    """A mapping that reads each tensor anew, so that it is gone as soon as its user drops it."""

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
    """A file of tensors. It stays open while a reader is left, so its folder may be removed."""

    def __init__(self, path: Path, *, is_temporary: bool = False) -> None:
        self._file, self._lock = io.FileIO(path), threading.Lock()
        weakref.finalize(self, _close, self._file, path if is_temporary else None, os.getpid())
        self.size = os.fstat(self._file.fileno()).st_size

    def last_bytes(self, count: int) -> bytes:
        with self._lock:
            self._file.seek(max(0, self.size - count))
            return self._file.read(count)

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
            left = flat.view(torch.uint8).numpy().data
            with self._lock:
                self._file.seek(offset)
                while left:
                    if not (count := self._file.readinto(left)):
                        raise OSError("A file of tensors was cut short while it was being read.")
                    left = left[count:]
            return flat.as_strided(tuple(shape), tuple(strides))

        return read


def _close(file: io.FileIO, doomed: Path | None, owner: int) -> None:
    file.close()
    if doomed and owner == os.getpid():
        doomed.unlink(missing_ok=True)
