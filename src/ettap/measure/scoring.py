"""A model's score on the user's own data, whether it runs in PyTorch or on a runtime."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from ettap._upstream import pytree
from ettap.eager.interpreter import Interpreter
from ettap.eager.predictions import READINGS, Reading
from ettap.eager.scores import READY_MADE, by_reading, chosen_reading
from ettap.errors import EttapError
from ettap.etrecord.arguments import Signature
from ettap.etrecord.inputs import Call, slots_of_graph
from ettap.model.batches import Piece, pieces_of, streamed
from ettap.model.criteria import Criteria

Results = Sequence[Sequence[Any]]
Run = Callable[[list[Call]], Results]
"""Makes calls in order, and keeps the model's state from one use to the next."""
Start = Callable[[], Run]
"""Gives a `Run` whose state is fresh."""
Part = Literal["all", "search", "held back"]

_AT_ONCE = 16
_ONE_IN = 3
"""Of every so many calls, one is held back."""


class Score(NamedTuple):
    """A metric's value, and how many calls it was taken over."""

    value: float
    calls: int = 0
    """How many it is taken over, if that is known."""
    error: float | None = None
    """Its standard error, if that can be told."""


def in_pytorch(program: ExportedProgram) -> Start:
    graph, slots = Interpreter(program), slots_of_graph(program)

    def start() -> Run:
        pending = deque[Call]()
        steps = graph.run(iter(pending.popleft, None))

        def one(call: Call) -> list[Any]:
            pending.append(
                [x.to(s.dtype) if s.dtype else x for x, s in zip(call, slots, strict=True)]
            )
            return graph.outputs_in(next(steps))

        return lambda calls: list(map(one, calls))

    return start


def score_by(criteria: Criteria, out_spec: Any, pairs: Iterable[Sequence[Sequence[Any]]]) -> Score:
    """Of the reference's outputs and the model's, call by call, in the model's own structure."""
    assert criteria.metric is not None
    tallies: dict[Reading, _Tally] = {reading: _Tally() for reading in READINGS}
    for pair in pairs:
        try:
            values = by_reading(
                criteria.metric, *(pytree.tree_unflatten(x, out_spec) for x in pair)
            )
        except EttapError:
            raise
        except Exception as error:
            raise EttapError(
                f"The metric failed: {error!r}. It is called as metric(reference, actual) with "
                "the model's outputs, and returns one number."
            ) from error
        shape = getattr(pair[0][0], "shape", ())
        rows = max(1, math.prod(shape[:-1] if len(shape) < 4 else shape[:1]))
        tallies = {reading: tallies[reading] for reading in values if reading in tallies}
        for reading, tally in tallies.items():
            tally.add(values[reading], max(1, math.prod(shape)) if reading == "ids" else rows)
    if not any(tally.count for tally in tallies.values()):
        raise EttapError("There are no samples. Check that samples= is not empty.")
    tally = tallies[chosen_reading(criteria.metric, tallies)]
    return (
        tally.mean() if criteria.metric in READY_MADE.values() else Score(tally.worst, tally.count)
    )


@dataclass
class _Tally:
    """The running sums of the calls' scores."""

    count: int = 0
    weight: int = 0
    total: float = 0.0
    squares: float = 0.0
    worst: float = math.inf

    def add(self, value: float, weight: int) -> None:
        self.count += 1
        self.weight += weight
        self.total += weight * value
        self.squares += weight * value * value
        self.worst = value if math.isnan(value) or value < self.worst else self.worst

    def mean(self) -> Score:
        mean = self.total / self.weight
        variance = max(0.0, self.squares / self.weight - mean * mean)
        return Score(mean, self.count, math.sqrt(variance / self.count) if self.count > 1 else None)


@dataclass(frozen=True)
class Scorer:
    """Scores any form of the model on the user's data, which is gone through anew each time."""

    criteria: Criteria
    signature: Signature
    calls: list[Call]
    """The data, if the criteria have none."""
    reference: Start

    def score(self, start: Start, part: Part = "all") -> Score:
        if loops := self.criteria.evaluate:
            return self._evaluated(loops[-1 if part == "held back" else 0], start())
        return score_by(self.criteria, self.signature.out_spec, self._pairs(start(), part))

    def pieces(self, part: Part) -> Iterator[Piece]:
        samples = self.criteria.samples
        each = map(Piece, self.calls) if samples is None else streamed(self.signature, samples)
        for index, piece in enumerate(each, 1):
            if part == "all" or (index % _ONE_IN == 0) == (part == "held back"):
                yield piece

    def _pairs(self, run: Run, part: Part) -> Iterator[list[list[Any]]]:
        reference, pieces = self.reference(), self.pieces(part)
        while some := list(itertools.islice(pieces, _AT_ONCE)):
            calls = [piece.call for piece in some]
            for piece, *sides in zip(some, reference(calls), run(calls), strict=True):
                yield list(map(piece.own, sides))

    def _evaluated(self, loop: Callable[[Any], Any], run: Run) -> Score:
        """A score from 0 to 1 is taken for a share of its samples, such as an accuracy."""
        try:
            value = float(loop(model := _StandIn(self.signature, run).eval()))
        except EttapError:
            raise
        except Exception as error:
            raise EttapError(
                f"evaluate= failed: {error!r}. It is given a callable that stands for the model, "
                "and returns one number."
            ) from error
        if not (0 <= value <= 1 and model.samples):
            return Score(value)
        return Score(value, error=math.sqrt(value * (1 - value) / model.samples))


class _StandIn(nn.Module):
    """The callable that the user's loop gets for the model. It takes batches of any size."""

    def __init__(self, signature: Signature, run: Run) -> None:
        super().__init__()
        self._signature, self._run, self.samples = signature, run, 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        pieces = list(pieces_of(self._signature, args, kwargs))
        self.samples += sum(piece.samples for piece in pieces)
        with torch.no_grad():
            results = self._run([piece.call for piece in pieces])
        first, *others = (piece.own(each) for piece, each in zip(pieces, results, strict=True))
        flat = list(map(torch.cat, zip(first, *others, strict=True))) if others else first
        return pytree.tree_unflatten(flat, self._signature.out_spec)
