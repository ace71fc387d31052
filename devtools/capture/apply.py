"""`ettap apply`: the one watcher that does change a lowering."""

from executorch.exir.backend.partitioner import Partitioner

from ettap.devtools.build.lowering import load_quantized_kernels
from ettap.devtools.build.mending import classes_of, digest_of_graph, mended
from ettap.devtools.capture.recording import Recording
from ettap.devtools.capture.watcher import Watcher
from ettap.devtools.report.fix_file import FixFile
from ettap.errors import EttapError

_AGAIN = "Run `ettap fix --save` on this command again."


class Refusal(BaseException):
    """Stops the command before it writes a program. No `except Exception` of its own catches it."""


class Mender(Watcher):
    def __init__(self, fix: FixFile) -> None:
        super().__init__()
        self._fix, self._refusal = fix, ""

    def partitioner_for(self, number: int, method: str, given: Partitioner) -> Partitioner:
        if number != self._fix.lowering or (own := self._fix.methods.get(method)) is None:
            return given
        if own.change.off:
            load_quantized_kernels()
        return mended(given, own.change)

    def shown(self, recording: Recording) -> None:
        for name, own in self._fix.methods.items() if self._is_meant(recording) else ():
            if name not in recording.edges:
                self._refuse(f"The fix is for a method {name!r}, which this model does not have.")
            if digest_of_graph(recording.edges[name]) != own.graph:
                self._refuse(f"The graph of {name} has changed since the fix was made.")

    def emitting(self, recording: Recording) -> None:
        for name, own in self._fix.methods.items() if self._is_meant(recording) else ():
            used = classes_of(recording.partitioners(name))
            if used[: len(own.partitioners)] != own.partitioners:
                self._refuse(
                    f"The fix is for {' and '.join(own.partitioners)}, and {name} is lowered with "
                    f"{' and '.join(used) or 'no partitioner'}."
                )
        if self.trouble:
            self._refuse(f"The fix cannot be applied ({self.trouble}).")

    def check(self, status: int) -> None:
        """After the command, which has ended with this exit code."""
        if self._refusal:
            raise EttapError(f"{self._refusal} The command was stopped. {_AGAIN}")
        made = [each for each in self.finished if self._is_meant(each)]
        if status == 0 and self._fix.methods and not made:
            raise EttapError(
                f"The fix is for lowering {self._fix.lowering}, and the command made no such "
                f"program, so nothing that it wrote is mended. {_AGAIN}"
            )
        if status == 0 and any(isinstance(each.outcome, Exception) for each in made):
            raise EttapError(
                f"The mended lowering failed, and the command went on without it. {_AGAIN}"
            )

    def _is_meant(self, recording: Recording) -> bool:
        return recording.number == self._fix.lowering

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        raise Refusal(reason)
