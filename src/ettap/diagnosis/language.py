"""The evidence on a language model: how far its predictions are off, and in which step."""

import itertools
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ettap.diagnosis.debugger import MethodDebugger
from ettap.eager.tokens import Divergence
from ettap.etrecord.inputs import Call
from ettap.etrecord.plans import plan_of
from ettap.jobs.builder import Build
from ettap.jobs.job import Method
from ettap.measure.float_model import Losses
from ettap.measure.language import (
    Logits,
    divergence_over,
    logits_by,
    logits_of_the_original,
    losses_by_part,
)
from ettap.measure.outputs import Results
from ettap.measure.scoring import in_pytorch
from ettap.model.criteria import Criteria
from ettap.model.feeders import CacheFeeder
from ettap.model.prompt import Passage, Prompt
from ettap.noise.constants import MAX_KL
from ettap.report.types import Language, Source


@dataclass(frozen=True)
class Forms:
    """The outputs that the prompt's calls have in each form of the model."""

    exported: Results
    edge: Results
    program: Results
    uncompressed: Results | None
    """Of the same program with float weights, if a converter compresses them."""


@dataclass(frozen=True)
class LanguageProbe:
    """Measures a method that has a prompt."""

    debugger: MethodDebugger
    build: Build
    prompt: Prompt
    forms: Forms

    def measured(self, losses: Losses | None) -> Language:
        prompt, logits = self.prompt, self._logits(losses)
        self.debugger.job.progress("Comparing the predictions")
        sources = dict[Source, float]()
        for (_, before), (source, after) in itertools.pairwise(logits):
            assert source is not None
            kl = Divergence.of(reference=before, actual=after).mean
            sources[source] = sources.get(source, 0.0) + kl
        if self.forms.uncompressed and sources["backend"] > MAX_KL:
            del sources["quantization"]  # Two programs that are both ruined may well agree.
        whole = Divergence.of(reference=logits[0][1], actual=logits[-1][1])
        if prompt.passages or isinstance(prompt.feeder, CacheFeeder):
            whole = self._in_a_closed_loop()
        return Language(
            prompt.against,
            prompt.file or "the prompt",
            len(whole.kl),
            *(whole.mean, whole.error, float(whole.agrees.float().mean())),
            certainty=float(whole.certainty.mean()),
            max_kl=max_kl_of(self.debugger.job.criteria),
            sources=sources,
            parts=tuple(losses_by_part(losses, prompt)) if losses else (),
        )

    def _logits(self, losses: Losses | None) -> list[tuple[Source | None, Tensor]]:
        """Of each form in turn, with the step that has made it of the one before."""
        prompt, forms = self.prompt, self.forms
        steps: list[tuple[Source | None, Results | None]] = [
            ("rewrites", losses.influence.expected if losses else None),
            ("quantization" if losses else "rewrites", forms.exported),
            ("rewrites", forms.edge),
            ("backend", forms.uncompressed),
            ("quantization" if forms.uncompressed else "backend", forms.program),
        ]
        found = [(source, prompt.logits(results)) for source, results in steps if results]
        if prompt.original:
            own = Passage(prompt.whole.tokens, prompt.spans)
            found.insert(0, (None, logits_of_the_original(prompt, own)))
        return found

    def _in_a_closed_loop(self) -> Divergence:
        """The calls that were diagnosed have the reference's cache. Here each form has its own."""
        debugger, prompt = self.debugger, self.prompt
        reference = reference_logits(debugger.job.methods[debugger.method])
        plan = plan_of(self.build.program.executorch_program, debugger.method)
        if debugger.job.target.lack_for(plan):
            edge = in_pytorch(self.build.record.reference)
            return divergence_over(prompt.scored, reference, logits_by(prompt.feeder, edge))
        with debugger.session(debugger.shipping(self.build), self.build) as session:
            count = len(self.forms.program[0])

            def run(calls: list[Call]) -> Results:
                return [outputs[-count:] for outputs in session.call(calls)]

            return divergence_over(prompt.scored, reference, logits_by(prompt.feeder, lambda: run))


def reference_logits(method: Method) -> Logits:
    assert method.prompt is not None
    if method.prompt.original:
        return partial(logits_of_the_original, method.prompt)
    return logits_by(
        method.prompt.feeder, in_pytorch(method.float_model or method.subject.exported)
    )


def max_kl_of(criteria: Criteria) -> float | None:
    """A target of the user's own takes the default's place."""
    has_another = criteria.min_score is not None or criteria.tolerance
    return criteria.max_kl if criteria.max_kl is not None or has_another else MAX_KL
