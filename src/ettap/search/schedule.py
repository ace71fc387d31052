"""Trials through an executor, each made once."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from enum import Enum
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor

from ettap._cache import cache_folder
from ettap._files import StrPath, writable
from ettap._processes import Waiters, comes_true, cores
from ettap.errors import EttapError, first_line
from ettap.etrecord.inputs import slots_of_graph
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.search.journal import Journal, SearchDigests
from ettap.search.outcome import Outcome
from ettap.search.trial import Trials
from ettap.targets.raw import to_bytes
from ettap.workers.shared_value import NotSentError

_MOST_WORKERS = 4


class OutdatedJournalError(Exception):
    """The journal was wrong about a trial, and has been emptied."""


@dataclass(frozen=True)
class Schedule:
    """Trials that go through an executor and a journal."""

    trials: Trials
    executor: Executor
    width: int
    """How many trials are worth starting at once."""
    journal: Journal
    progress: Callable[[str], None]

    def outcomes(self, sets: Sequence[Set[str]]) -> list[Outcome]:
        missing = {frozenset(names) for names in sets if self.journal.get(names) is None}
        futures: dict[Future[Outcome], frozenset[str]] = {}
        errors = []
        self.trials.pack()
        try:
            for names in missing:
                if self.trials.lowered_here:
                    self._keep(names, self.trials(names))
                else:
                    futures[self.executor.submit(self.trials, names)] = names
            while futures and comes_true(partial(_any_done, futures), None):
                future = next(each for each in futures if each.done())
                names, error = futures.pop(future), future.exception()
                if isinstance(error, NotSentError):
                    self.trials.lowered_here = str(error)
                    self._keep(names, self.trials(names))
                elif error:
                    errors.append(error)  # The others are still waited for, and kept.
                else:
                    self._keep(names, future.result())
        finally:
            for future in futures:
                future.cancel()
        if errors and isinstance(errors[0], EttapError | KeyboardInterrupt):
            raise errors[0]
        if errors:
            raise EttapError(
                f"A worker was lost ({first_line(errors[0])}). The finished trials are kept: "
                "start the search again to go on."
            ) from errors[0]
        return [outcome for names in sets if (outcome := self.journal.get(names))]

    def confirm(self, names: Set[str]) -> None:
        """No verdict rests on a stored word, since not all that decides a trial can be seen."""
        if (stored := self.journal.get(names)) and self.journal.is_from_the_file(names):
            if is_outdated := (fresh := self.trials(names)).kind != stored.kind:
                self.journal.forget()
            self.journal.add(names, fresh)
            if is_outdated:
                raise OutdatedJournalError

    def _keep(self, names: Set[str], outcome: Outcome) -> None:
        self.journal.add(names, outcome)
        self.progress(f"Searching for the least that fails (trial {len(self.journal)})")


def _any_done(futures: Collection[Future[Outcome]], seconds: float) -> bool:
    return bool(wait(futures, seconds, FIRST_COMPLETED).done)


@contextlib.contextmanager
def scheduled(
    trials: Trials,
    progress: Callable[[str], None],
    *,
    executor: Any = None,
    workers: int | None = None,
    journal: StrPath | bool = False,
) -> Iterator[Schedule]:
    executor, width = checked_executor(executor, workers)
    search = (
        SearchDigests(_fingerprint(trials), _settings(trials)) if journal else SearchDigests("")
    )
    with kept_journal(journal, search, trials.timeout) as kept, Waiters(width) as waiters:
        yield Schedule(trials, executor or waiters, width, kept, progress)


def checked_executor(executor: Any, workers: int | None) -> tuple[Executor | None, int]:
    """And how many trials are worth starting at once."""
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise EttapError(f"workers is a number of processes, 1 or more; got {workers!r}.")
    if hasattr(executor, "get_executor"):  # A Dask client.
        executor = executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise EttapError(
            f"executor is a concurrent.futures.Executor or a Dask client, not {executor!r}."
        )
    local = min(_MOST_WORKERS, cores())
    return executor, workers or (_MOST_WORKERS if executor else local)


@contextlib.contextmanager
def kept_journal(
    journal: StrPath | bool, search: SearchDigests, timeout: float
) -> Iterator[Journal]:
    """If `journal` is True it is kept in the user's cache, until the search has finished."""
    path = _in_cache(search) if journal is True else Path(journal) if journal else None
    yield Journal(path, search, timeout)
    if path and journal is True:
        path.unlink(missing_ok=True)


def _in_cache(search: SearchDigests) -> Path | None:
    with contextlib.suppress(EttapError):
        name = f"{search.subject[:32]}{search.settings[:16]}.jsonl"
        return writable(folder / name) if (folder := cache_folder()) else None
    return None


def _fingerprint(trials: Trials) -> str:
    """Of the model and its inputs. Journals of version 1 have this alone, so it must not change."""
    edge, criteria = trials.edge, trials.criteria
    inners = list(map(unwrapped, trials.lowering.partitioners))
    settings = (
        [version(name) for name in ("executorch", "torch")],
        [(type(p).__qualname__, getattr(p, "delegation_spec", None)) for p in inners],
        (criteria.tolerance, criteria.min_score, getattr(criteria.metric, "__qualname__", None)),
        trials.target.runner,
        *filter(None, [trials.precision, trials.is_simulated]),
        edge.graph_module.code,
    )
    digest = hashlib.sha256(repr(settings).encode())
    inputs = (value for call in trials.calls for value in call)
    for value in (*edge.state_dict.values(), *edge.constants.values(), *inputs):
        is_tensor = isinstance(value, Tensor)
        digest.update(
            to_bytes(value.detach(), range(value.dim())) if is_tensor else repr(value).encode()
        )
    return digest.hexdigest()


def _settings(trials: Trials) -> str:
    """Of what else decides a trial's outcome, as far as it can be seen from here."""
    lowering, metric = trials.lowering, trials.criteria.metric
    code = getattr(getattr(metric, "func", metric), "__code__", None)
    plain = bool | int | float | str | Enum
    settings = (
        trials.partitions,
        [
            sorted(item for item in vars(unwrapped(each)).items() if isinstance(item[1], plain))
            for each in lowering.partitioners
        ],
        (lowering.compile_config, lowering.backend_config),
        code and (code.co_code, code.co_names, code.co_consts, getattr(metric, "keywords", None)),
        [slot.describe() for slot in slots_of_graph(trials.edge)],
    )
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(settings)).encode()).hexdigest()
