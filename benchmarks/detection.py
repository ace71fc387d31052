"""How large must a fault be to be named, in models that ettap's rules were not written for?

On XNNPACK, for ettap, for upstream's tap at the ends of layers, and for every tensor marked as an
output. Each model must be healthy in each precision. Then faults are planted at seeded random
layers. A trial is `named` if every place that the tool blames holds the planted layer, and
`innocent` if one does not. A fault that leaves the end of every layer bitwise as it was is no
trial; upstream's tap finds that out. A run resumes from RESULTS.
"""

import argparse
import functools
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import ettap
from benchmarks import accuracy, faults, peers, results
from benchmarks.meter import lowered, warm_up
from benchmarks.models import HELD_OUT
from benchmarks.plot import write_panels
from benchmarks.quiet import be_quiet
from benchmarks.results import Entry

SIZES = {
    "fp32": (0.0001, 0.001, 0.01, 0.1),
    "fp16": (0.003, 0.01, 0.03, 0.1),
    "int8": (0.01, 0.03, 0.1, 0.3),
    "dynamic_int8": (0.01, 0.03, 0.1, 0.3),
}
TARGETS = {"fp32": 0.01, "fp16": 0.03, "int8": 0.1, "dynamic_int8": 0.1}
TOOLS = {"ettap": "ettap", "tap": "upstream's tap", "all": "mark all"}
OUTCOMES = ("named", "innocent", "false healthy", "other")


@dataclass(frozen=True)
class Trial:
    model: str
    precision: str
    size: float = 0.0
    """0 for the healthy model."""
    turn: int = 0
    """How many trials of this model and precision came before: at the target size, or off it."""

    def __str__(self) -> str:
        fault = f"{_percent(self.size)}:{self.turn}" if self.size else "healthy"
        return f"{self.model}:{self.precision}:{fault}"

    @property
    def is_target(self) -> bool:
        return self.size == TARGETS[self.precision]

    def fault(self) -> faults.Fault:
        """The kinds take turns, so one with few places is tried as often as any other."""
        choices = _places(self.model, self.precision)
        kinds, rng = sorted(choices), random.Random(str(self))
        lap, index = divmod(self.turn, len(kinds))
        random.Random(f"{self.model} {self.precision} {self.is_target} {lap}").shuffle(kinds)
        kind = kinds[index]
        module = rng.choice(choices[kind])
        unit = faults.unit_of(kind, module, *_float_model(self.model))
        return faults.Fault(module, kind, self.size, seed=rng.getrandbits(32), unit=unit)


def trials() -> Iterator[Trial]:
    """Without end. Each 16 have every model in every precision, half of them at the target size."""
    for lap, shift in ((lap, shift) for lap in itertools.count() for shift in range(len(HELD_OUT))):
        for column, precision in enumerate(SIZES):
            row = (column + shift) % len(HELD_OUT)
            others = [size for size in SIZES[precision] if size != TARGETS[precision]]
            is_target = (lap + shift + column // 2) % 2 == 0
            size = TARGETS[precision] if is_target else others[(lap // 2 + row) % len(others)]
            yield Trial(list(HELD_OUT)[row], precision, size, lap // 2)


def _exported(model: str, precision: str) -> tuple[Any, Any]:
    return accuracy.exported(model, precision, "xnnpack")


@functools.cache
def _float_model(model: str) -> tuple[Any, Any]:
    return HELD_OUT[model]()


@functools.cache
def _places(model: str, precision: str) -> dict[str, list[str]]:
    found = faults.places(lambda: lowered(_exported(model, precision)[0]))
    # Another operator has no size, and a dynamically quantized layer's channel is its scale.
    left_out = {"operator", "channel"} if "scale" in found else {"operator"}
    return {kind: modules for kind, modules in found.items() if kind not in left_out}


@functools.cache
def _healthy_taps(model: str, precision: str) -> Any:
    return peers.upstream_taps(*_exported(model, precision), peers.layer_ends)


_warm_up_once = functools.cache(warm_up)


@functools.cache
def _plain_seconds(model: str, precision: str) -> float:
    _warm_up_once()
    exported, inputs = _exported(model, precision)
    start = time.perf_counter()
    ettap.run(lowered(exported), inputs)
    return time.perf_counter() - start


def by_ettap(trial: Trial) -> Entry:
    options: Any = {"check_fidelity": False, "repeat": 1} if trial.size else {}
    report = ettap.diagnose(*_exported(trial.model, trial.precision), cache=False, **options)
    blamed = [sorted({culprit.module, *culprit.modules}) for culprit in report.culprits]
    return {"verdict": report.verdict, "blamed": blamed, "doubts": report.doubts}


def by_upstream_tap(trial: Trial) -> Entry:
    """`effect` is the relative change of the first value that differs from the healthy run's."""
    healthy = rows, values = _healthy_taps(trial.model, trial.precision)
    if trial.size:
        exported = _exported(trial.model, trial.precision)
        rows, values = peers.upstream_taps(*exported, peers.layer_ends)
    changes = ((b - a)[a != b].norm() / a.norm() for a, b in zip(healthy[1], values, strict=True))
    return {**_by_threshold(rows, trial), "effect": next(filter(None, map(float, changes)), 0.0)}


def by_marking_all(trial: Trial) -> Entry:
    rows, _ = peers.upstream_taps(*_exported(trial.model, trial.precision), peers.every_tensor)
    return _by_threshold(rows, trial)


def _by_threshold(rows: Sequence[tuple[set[str], float]], trial: Trial) -> Entry:
    blamed = list(map(sorted, peers.suspected_places(rows, trial.precision)))
    lowest = round(min(sqnr for _, sqnr in rows), 1)
    return {"verdict": "faulty" if blamed else "healthy", "blamed": blamed, "lowest_sqnr": lowest}


def attempt(trial: Trial, tool: Callable[[Trial], Entry]) -> Entry:
    """`time` is the tool's on a healthy model, as a multiple of a plain lowering and run."""
    if not trial.size:
        plain, start = _plain_seconds(trial.model, trial.precision), time.perf_counter()
        return {**tool(trial), "time": round((time.perf_counter() - start) / plain, 2)}
    fault = trial.fault()
    if tool is by_upstream_tap:
        _healthy_taps(trial.model, trial.precision)  # Before the fault is planted.
    # Marking every tensor can take the layer, and with it the fault, off the delegate.
    with faults.planted(fault, surely=tool is not by_marking_all):
        return {"kind": fault.kind, "module": fault.module, **tool(trial)}


def outcome(entry: Entry) -> str:
    if blamed := entry.get("blamed"):
        return "named" if all(entry["module"] in place for place in blamed) else "innocent"
    return "false healthy" if entry.get("verdict") == "healthy" else "other"


def _percent(size: float) -> str:
    return f"{size * 100:g}%"


def _words(entry: Entry) -> str:
    blamed = ["+".join(place) or "forward" for place in entry.get("blamed", ())]
    return "; ".join([entry.get("verdict") or entry["died"], *blamed, *entry.get("doubts", ())])


class Scores:
    def __init__(self, chosen: Sequence[Trial], entries: dict[results.Key, Entry]) -> None:
        self._entries = entries
        self.healthy = [trial for trial in chosen if not trial.size]
        self.idle = [t for t in chosen if t.size and self.about(t, "effect") == 0]
        self.trials = [trial for trial in chosen if trial.size and trial not in self.idle]

    def about(self, trial: Trial, field: str) -> Any:
        entries = (self._entries.get((str(trial), tool), {}) for tool in TOOLS)
        return next((entry[field] for entry in entries if field in entry), None)

    def done(self, some: Sequence[Trial], tool: str) -> dict[Trial, Entry]:
        return {t: entry for t in some if (entry := self._entries.get((str(t), tool)))}

    def at(self, precision: str, size: float) -> list[Trial]:
        return [t for t in self.trials if (t.precision, t.size) == (precision, size)]

    def share_named(self, some: Sequence[Trial], tool: str) -> float | None:
        named = [outcome(entry) == "named" for entry in self.done(some, tool).values()]
        return sum(named) / len(named) if named else None

    def print_table(self, title: str, groups: dict[str, list[Trial]]) -> None:
        rows: list[list[object]] = [
            [title, *(cell for tool in TOOLS for cell in (f"| {tool}: trials", *OUTCOMES))]
        ]
        for label, some in groups.items():
            counts = [Counter(map(outcome, self.done(some, tool).values())) for tool in TOOLS]
            rows.append(
                [label, *(n for c in counts for n in (c.total(), *(c[o] for o in OUTCOMES)))]
            )
        print()
        results.print_table(rows)


def summarize(scores: Scores) -> None:
    for tool, title in TOOLS.items():
        done = scores.done(scores.healthy, tool)
        alarms = {t: entry for t, entry in done.items() if entry.get("verdict") != "healthy"}
        print(f"Healthy for {title}: {len(done) - len(alarms)} of {len(done)} healthy models.")
        if times := sorted(entry["time"] for entry in done.values() if "time" in entry):
            print(f"  {statistics.median(times):.2f} ({times[0]} to {times[-1]}) plain lowerings.")
        for trial, entry in alarms.items():
            print(f"  {trial}: {_words(entry)}")
    by_size = {
        f"{precision} {_percent(size)}{' *' * (size == TARGETS[precision])}": scores.at(
            precision, size
        )
        for precision, sizes in SIZES.items()
        for size in sizes
    }
    targets = [trial for trial in scores.trials if trial.is_target]
    scores.print_table("Size (* target)", {**by_size, "All targets": targets, "All": scores.trials})
    by_kind = {k: [t for t in targets if scores.about(t, "kind") == k] for k in faults.KINDS}
    scores.print_table("At the targets", {kind: some for kind, some in by_kind.items() if some})
    print(f"\n{len(scores.idle)} faults changed no value, and are left out.")
    for tool, title in TOOLS.items():
        if done := scores.done(targets, tool).values():
            among = sum(any(e["module"] in place for place in e.get("blamed", ())) for e in done)
            print(
                f"At the targets {title} has the layer among its places in {among} of {len(done)}."
            )
    for trial, entry in scores.done(targets, "ettap").items():
        if outcome(entry) != "named":
            fault = (scores.about(trial, field) for field in ("kind", "module"))
            print("ettap misses", trial, *fault, f"({outcome(entry)}): {_words(entry)}")


def plot(scores: Scores, path: Path) -> None:
    panels = {
        precision: {
            title: {size: scores.share_named(scores.at(precision, size), tool) for size in sizes}
            for tool, title in TOOLS.items()
        }
        for precision, sizes in SIZES.items()
    }
    write_panels(path, panels, TARGETS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--trials", type=int, default=96)
    parser.add_argument("--only", choices=(*TOOLS, "summary"))
    parser.add_argument("--redo", action="store_true", help="forget ettap's answers")
    parser.add_argument("--shard", type=results.shard, default="1/1", metavar="I/N")
    parser.add_argument("--plot", type=Path, metavar="SVG")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one trial")
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    # Shards share out the settings, so that each of those is exported only once.
    settings = list(itertools.product(SIZES, HELD_OUT))[options.shard]
    chosen = [Trial(model, precision) for precision, model in settings]
    chosen += [
        t for t in itertools.islice(trials(), options.trials) if (t.precision, t.model) in settings
    ]
    if options.redo:
        results.forget(options.results, ((str(trial), "ettap") for trial in chosen))
    tools = {"tap": by_upstream_tap, "ettap": by_ettap, "all": by_marking_all}
    jobs = {
        (str(trial), name): functools.partial(attempt, trial, tool)
        for trial in chosen
        for name, tool in tools.items()
        if options.only in (None, name)
    }
    results.fill(options.results, jobs, options.timeout)
    scores = Scores(chosen, results.read(options.results))
    summarize(scores)
    if options.plot:
        plot(scores, options.plot)


if __name__ == "__main__":
    main()
