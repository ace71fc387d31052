"""A prompt as the calls of one method, and the text that its outputs make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ettap.model.feeders import Feeder
from ettap.model.tokenizer import Tokenizer
from ettap.report.types import Cause, Continuation


@dataclass(frozen=True)
class Passage:
    """Tokens that are fed from position 0 on, and the calls that bring them in."""

    tokens: Sequence[int]
    spans: Sequence[range]


@dataclass(frozen=True)
class Prompt:
    """A prompt and its continuation by the reference, whose tokens every run is fed."""

    text: str
    tokenizer: Tokenizer
    feeder: Feeder
    against: str
    given: tuple[int, ...]
    new: tuple[int, ...]
    spans: Sequence[range]
    """Of the method's calls. Where it is given its cache, they may start late in the text."""
    whole: Passage
    original: Callable[[Sequence[int]], Tensor] | None = None
    """The logits of a text by the model that the exporter started from, if the user gave that."""
    file: str = ""
    """The name of a text that is scored in the prompt's place."""
    passages: Sequence[Passage] = ()
    """Of that text."""
    cause: Cause | None = None
    """A fault in the way that the methods hand their cache on."""

    @property
    def scored(self) -> Sequence[Passage]:
        return self.passages or [self.whole]

    def logits(self, results: Sequence[Sequence[Any]]) -> Tensor:
        """Of all the method's calls, without those of padding."""
        return torch.cat(list(map(self.feeder.rows, self.spans, results)))

    def continued(self, results: Sequence[Sequence[Any]]) -> Continuation:
        def piece(before: Sequence[int], token: int) -> str:
            """Alone, a token would lose the space in front of it."""
            texts = [self.tokenizer.decode([*self.given, *before, *end]) for end in ([], [token])]
            return texts[1][len(texts[0].rstrip("\ufffd")) :] or f"<{token}>"

        pieces = tuple(piece(self.new[:index], token) for index, token in enumerate(self.new))
        for index, token in enumerate(self.logits(results)[-len(self.new) :].argmax(-1).tolist()):
            if token != self.new[index]:
                instead = piece(self.new[:index], token)
                return Continuation(self.text, self.against, pieces, index, instead)
        return Continuation(self.text, self.against, pieces)
