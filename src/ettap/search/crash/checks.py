"""The checks that tell a program's failure from one of ettap's own, or of the set-up.

Each returns the other explanation that it found, or "". `judge.failure` draws the conclusion.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ettap.backends import backend_of
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.plans import plan_of
from ettap.judge.failure import FailureEvidence
from ettap.lowering.lowering import Lowering
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.report.types import Failure
from ettap.search.crash.missing import without_kernel
from ettap.search.crash.sizes import unbounded_size
from ettap.search.outcome import Outcome, outcome_of
from ettap.search.trial import Trials
from ettap.targets.host import LIBRARIES
from ettap.targets.integer_interface import IntegerInterface
from ettap.targets.session import Session

RUNNING = ("load", "execute")
_NOT_INSTALLED = ("ModuleNotFoundError:", "ImportError:")
_IN_EVERY_RUNTIME = {"aten", "dim_order_ops", "executorch_prim"}
_ALSO_IN_THE_WHEEL = {"quantized_decomposed"}
_NOT_SEARCHED = (
    "The program fails at {0.stage}. Further builds would tell whether the set-up or a layer is at "
    "fault, and which. {1}\n{0.message}"
)


def before_any_build(trials: Trials) -> FailureEvidence:
    """What the user's own program shows."""
    own = trials.lowering.own_build
    if not isinstance(own, LoweredProgram):
        return FailureEvidence(None, {"inputs": ""})
    return FailureEvidence(None, {"inputs": _other_interface(trials, own)})


def _other_interface(trials: Trials, own: LoweredProgram) -> str:
    """A pass of `to_executorch` may retype inputs and outputs in a way that ettap cannot follow."""
    plan = plan_of(own.executorch_program, trials.method)
    return (change := IntegerInterface.of(plan, trials.exported).unexplained()) and (
        f"The command made its program, but ettap cannot judge it: {change}, since a pass of "
        "to_executorch changed it, and the graph has no scale for that. Diagnose an export that "
        "keeps its inputs and outputs as they are."
    )


def of_an_untapped_failure(trials: Trials, failure: Failure) -> FailureEvidence:
    """All that needs no search, for a failure that a build like the user's own has shown.

    Raises if PyTorch refuses the inputs too.
    """
    evidence = replace(before_any_build(trials), failure=failure)
    evidence = evidence.with_checks({"installed": _not_installed(trials, failure)})
    if evidence.is_explained_away:
        return evidence
    if failure.stage == "execute":
        trials.expected.values  # noqa: B018
    evidence = evidence.with_checks({"replay": "", "taps": ""})
    if trials.lowering.obstacle:
        return evidence.with_checks(
            {"replay": _NOT_SEARCHED.format(failure, trials.lowering.obstacle)}
        )
    cause = unbounded_size(trials.exported, trials.calls, failure)
    evidence = evidence.with_checks({"control": _fails_on_anything(trials, failure)})
    return replace(evidence, causes=(cause,) if cause else ())


def _not_installed(trials: Trials, failure: Failure) -> str:
    if failure.stage == "lowering":
        if not failure.message.startswith(_NOT_INSTALLED):
            return ""
        return f"Lowering needs a package that does not import. Install it.\n{failure.message}"
    known = _IN_EVERY_RUNTIME | (set() if trials.target.may_lack_kernels else _ALSO_IN_THE_WHEEL)
    spaces = {name: name.partition("::")[0] for name in without_kernel(failure.message)}
    if not (lacking := [name for name, space in spaces.items() if space not in known]):
        return ""
    libraries = " and ".join(sorted({spaces[name] for name in lacking}))
    who = "The runner" if trials.target.runner else "The installed runtime"
    here = f", or list a build of the library for this machine in {LIBRARIES}"
    return (
        f"{who} does not have the kernel library for {libraries}, so it cannot load this program "
        f"({', '.join(lacking)}). Pass a runner that is linked with that library"
        f"{'' if trials.target.device else here}."
    )


class _Sum(nn.Module):
    """The control: a model that any working backend takes."""

    def forward(self, x: Tensor) -> Tensor:
        return x + x


def _fails_on_anything(trials: Trials, failure: Failure) -> str:
    """The control. It has two graphs, since the operator of one may be the model's own fault."""

    def tried(model: type[nn.Module], *, delegated: bool = True) -> Outcome:
        return trials.uncounted(partial(_control, model=model, delegated=delegated))

    def fails(outcome: Outcome) -> bool:
        if failure.stage == "lowering":
            names = {said.partition(":")[0] for said in (outcome.message, failure.message)}
            return outcome.kind == "lowering" and (outcome.is_fatal or len(names) == 1)
        return outcome.kind in (RUNNING if trials.target.runner else (failure.stage,))

    if not fails(tried(_Sum)):
        return ""
    where = "the runner" if trials.target.runner else "the installed runtime"
    if failure.stage != "lowering" and fails(tried(_Sum, delegated=False)):
        return f"{failure.message}\nA single sum fails with nothing delegated too. Check {where}."
    if tried(nn.ReLU) == Outcome("passed"):
        return ""
    titles = list(dict.fromkeys(backend_of(each).title for each in trials.lowering.partitioners))
    backends = " and ".join(titles)
    if failure.stage == "lowering":
        together = ", and that these partitioners can follow one another" * (len(titles) > 1)
        return (
            f"Even a single sum does not lower to {backends} here, so no layer is at fault. Check "
            f"its toolchain and the partitioner's settings{together}.\n{failure.message}"
        )
    return (
        f"{failure.message}\nA single delegated sum fails too. Check that {where} has {backends}, "
        f"and that the program is for this chip and driver. {trials.target.device}".rstrip()
    )


def _control(trials: Trials, model: type[nn.Module], *, delegated: bool) -> Outcome:
    x, own = torch.ones(1, 4, 4, 4), trials.lowering
    lowering = Lowering.by_default(own.backend, list(map(unwrapped, own.partitioners)))
    if not delegated:
        lowering = Lowering(backend_of(None), [])
    program = lowering.program({"forward": torch.export.export(model(), (x,))})
    with Session(program, "forward", trials.target) as session:
        session.call([[x]])
        return Outcome("passed", "" if session.plan.delegates else "Nothing was delegated.")


def own_outcome(trials: Trials) -> Outcome | None:
    """Of the program that the user's command made. None if ettap has none."""
    own = trials.lowering.own_build
    if not isinstance(own, LoweredProgram):
        return None
    return outcome_of(lambda: trials.judged(trials.run(own)))


def unlike_the_command(trials: Trials, replay: Outcome, own: Outcome | None) -> str:
    """Whether ettap's untapped build fails where the command's own program does not."""
    is_ours = trials.lowering.has_lowered and replay.kind == "lowering"
    if not (is_ours or (own and replay.kind in RUNNING and own.kind != replay.kind)):
        return ""
    said = replay.message.strip().split("\n")[0 if replay.kind == "lowering" else -1]
    return (
        f"The command lowered its model, but ettap's own replay of that fails at {replay.kind} "
        f"({said}), so no layer was judged. This is no fault of the program. A pass or a "
        "partitioner that works only once, or only on the export's own objects, can cause it."
    ) + (f" {own.message}" if own and own.kind == "wrong" else "")
