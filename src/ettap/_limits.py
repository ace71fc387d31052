"""The most that ettap takes. Past these, it refuses at once and does not run out of memory."""

from dataclasses import dataclass
from pathlib import Path

from ettap.errors import EttapError

GIB = 2**30


@dataclass(frozen=True)
class Limit:
    """The most that ettap takes of something, and what to do about more."""

    most: int
    unit: str
    way_out: str

    def check(self, amount: int, subject: str) -> None:
        if amount > self.most:
            raise EttapError(
                f"{subject} has {amount:,} {self.unit}, and the limit is {self.most:,}. "
                f"{self.way_out}"
            )

    def check_file(self, file: Path) -> Path:
        self.check(file.stat().st_size, repr(str(file)))
        return file


NODES = Limit(200_000, "nodes", "Export a part of the model, such as its first blocks.")
TAPS = Limit(50_000, "taps", "Choose fewer with taps=.")
CALLS = Limit(10_000, "calls", "Give fewer inputs.")
LARGE_FILE = Limit(64 * GIB, "bytes", "Check that it is the right file.")
"""A model, a program, a record, a debug buffer or a run."""
RECORDING = Limit(64 * GIB, "bytes", "Record a part of the model, such as its first blocks.")
SMALL_FILE = Limit(4 * GIB, "bytes", "Check that it is the right file.")
"""Inputs and ETDumps, which are read whole."""
APP_OUTPUT = Limit(GIB, "bytes", "Give fewer calls, or a lower --tap-budget.")
"""An app has to hold it in one array."""
REPORT_FILE = Limit(GIB, "bytes", "Check that it is the right file.")
