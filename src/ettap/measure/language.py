"""A language model's loss in its own terms: KL divergence, by role and by block."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.tokens import Divergence
from ettap.measure.float_model import Losses
from ettap.measure.harm import HarmMeter
from ettap.measure.language_parts import roles_in
from ettap.measure.scoring import Part, Score, Scorer, Start
from ettap.model.feeders import Feeder
from ettap.model.prompt import Passage, Prompt
from ettap.noise import constants
from ettap.passes.graph.nodes import module_of
from ettap.report.blocks import block_of
from ettap.report.types import PartLoss, Role

Logits = Callable[[Passage], Tensor]
"""One form of the model: its rows of logits for a passage."""


def logits_by(feeder: Feeder, start: Start) -> Logits:
    return lambda passage: feeder.logits(start(), passage.tokens, passage.spans)


def logits_of_the_original(prompt: Prompt, passage: Passage) -> Tensor:
    """At the positions for which the method returns logits."""
    assert prompt.original is not None
    scored = (span if prompt.feeder.has_every_row else span[-1:] for span in passage.spans)
    return prompt.original(passage.tokens)[list(itertools.chain(*scored))]


def divergence_over(passages: Sequence[Passage], reference: Logits, actual: Logits) -> Divergence:
    each = [Divergence.of(reference=reference(one), actual=actual(one)) for one in passages]
    return Divergence.joined(each)


@dataclass(frozen=True)
class LanguageScorer(Scorer):
    """Scores a language model by minus its KL divergence over some passages."""

    feeder: Feeder
    passages: Sequence[Passage]
    expected: Sequence[Tensor]
    """The reference's logits for each."""

    def score(self, start: Start, part: Part = "all") -> Score:
        pairs = zip(self.expected, map(logits_by(self.feeder, start), self.passages), strict=True)
        whole = Divergence.joined([Divergence.of(reference=a, actual=b) for a, b in pairs])
        return Score(-whole.mean, len(whole.kl), whole.error)


def losses_by_part(losses: Losses, prompt: Prompt) -> Iterator[PartLoss]:
    """Each role, each block, and the likeliest of their crossings, as if nothing else lost."""
    meter, roles = HarmMeter(losses, constants.MOST_CALLS_MAPPED), roles_in(losses.influence.graph)
    lossy = [n for n, loss in losses.by_node.items() if loss.local_sqnr < constants.SURELY_RIGHT_DB]
    places = {node: (roles[node], block_of(module_of(node))) for node in lossy}
    spans = [prompt.spans[index] for index in meter.chosen]
    expected = torch.cat(list(map(prompt.feeder.rows, spans, meter.expected)))
    tried: dict[frozenset[Node], float] = {}

    def loss_of(role: Role | None, block: int | None) -> PartLoss:
        nodes = frozenset(
            node
            for node, place in places.items()
            if role in (None, place[0]) and block in (None, place[1])
        )
        if nodes not in tried:
            rows = list(map(prompt.feeder.rows, spans, meter.results(nodes, meter.whole)))
            actual = torch.cat(rows) if rows else torch.empty(0)
            tried[nodes] = Divergence.of(reference=expected, actual=actual).mean
        return PartLoss(role, block, tried[nodes])

    cells = [(role, block) for role, block in dict.fromkeys(places.values()) if block is not None]
    by_role = {
        role: loss_of(role, None) for role in dict.fromkeys(role for role, _ in places.values())
    }
    by_block = {block: loss_of(None, block) for block in dict.fromkeys(block for _, block in cells)}
    cells.sort(key=lambda cell: -by_role[cell[0]].kl * by_block[cell[1]].kl)
    yield from (*by_role.values(), *by_block.values())
    yield from itertools.starmap(loss_of, cells[: constants.MOST_CELLS_MAPPED])
