"""Mutable buffers: do they start as the model's do, and keep what each call writes?"""

import itertools
from collections.abc import Iterator

from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.metrics import compare, first_mismatches, same_bits, unequal
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.report.findings import Cause, Culprit
from ettap.passes.nodes import source_of


def lost_state(examination: Examination) -> Iterator[Culprit]:
    """The buffers that a call finds otherwise than the call before left them."""
    for name, (buffer, update) in examination.replay.mutable.items():
        if buffer not in examination.seen_buffers:
            continue
        for call, (before, now) in enumerate(itertools.pairwise(examination.traces), 1):
            written, found = before.forced(update), now.state[buffer]
            if written is None or same_bits([written], [found]):
                continue
            is_stale = same_bits([before.state[buffer]], [found])
            what = "is stale: it lacks" if is_stale else "was overwritten: it does not hold"
            module, where = name.rpartition(".")[0], unequal(written, found)
            yield Culprit(
                kind="kernel",
                module=module,
                modules=(module,),
                ops=("copy_",),
                source=source_of(update),
                local_sqnr=compare(reference=written, actual=found).sqnr,
                problem=f"has a buffer, {name!r}, that {what} what the call before wrote",
                call=call,
                mismatches=first_mismatches(where, reference=written, actual=found),
                mismatched_share=float(where.float().mean()),
            )
            break


def missing_initial_values(examination: Examination) -> Iterator[Cause]:
    """Mutable buffers that start as zeros in the runtime, where that changes the outputs."""
    program = examination.replay.program
    stored = {**program.state_dict, **program.constants}
    names = [name for name in examination.manifest.uninitialized if stored[name].any()]
    if names and examination.judge.problem(
        Replay(program).results(examination.calls), even_if_quantized=True
    ):
        yield Cause(
            "uninitialized_buffer",
            f"The initial value of the mutable buffer {', '.join(map(repr, names))} is not in "
            "the program, so the runtime starts without it. Add InitializedMutableBufferPass "
            "to the passes of ExecutorchBackendConfig, or set the buffer in the model.",
            breaks_outputs=True,
        )
