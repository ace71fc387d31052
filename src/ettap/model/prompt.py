"""A prompt as the inputs of a language model, and the text that its outputs make."""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ettap.errors import EttapError, first_line
from ettap.etrecord.inputs import Call, Slot
from ettap.report.types import Continuation

_INTEGERS = (torch.int32, torch.int64)
_ROLES = {"attention_mask": "mask", "token_type_ids": "type", "pos": "position"}


@dataclass(frozen=True)
class Tokenizer:
    """The two functions that ettap needs of a tokenizer."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    @staticmethod
    def of(given: Any, *, is_chat: bool = False) -> "Tokenizer":
        """From an object of transformers or pytorch_tokenizers, a file, a folder or a name.

        With `is_chat`, a text is a user's turn in the tokenizer's chat template.
        """
        found = _loaded(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
        if not hasattr(found, "encode") or not hasattr(found, "decode"):
            raise EttapError(f"tokenizer= is a tokenizer, or its file, folder or name: {given!r}.")
        whole = _without_a_fixed_length(found)

        def encode(text: str) -> list[int]:
            if is_chat:  # The template holds all the special tokens that the model expects.
                return _encoded(whole, _as_a_turn(text, given, found), adds_tokens=False)
            tokens, start = _encoded(whole, text), _encoded(whole, "")[:1]
            # A prompt that was copied from an app spells its first token out.
            return tokens[1:] if start and tokens[:2] == start * 2 else tokens

        return Tokenizer(encode, found.decode)


def _without_a_fixed_length(tokenizer: Any) -> Any:
    """A tokenizer.json may ask for padding or truncation, which ExecuTorch's runner ignores."""
    for each in (tokenizer, getattr(tokenizer, "model", None)):
        if each is not None and hasattr(each, "no_padding"):
            own = copy.deepcopy(each)
            own.no_padding()
            own.no_truncation()
            return own
    return tokenizer


def _encoded(tokenizer: Any, text: str, *, adds_tokens: bool = True) -> list[int]:
    """A special token that the text spells out is one token, as in ExecuTorch's runner."""
    wanted = {
        "bos": adds_tokens and getattr(tokenizer, "bos_id", None) is not None,
        "eos": False,
        "add_special_tokens": adds_tokens,
        "allowed_special": "all",
    }
    taken = inspect.signature(tokenizer.encode).parameters
    found = tokenizer.encode(text, **{name: wanted[name] for name in wanted if name in taken})
    return list(getattr(found, "ids", found))


def _as_a_turn(text: str, given: Any, tokenizer: Any) -> str:
    """A tokenizer's file has no template. That is kept beside it."""
    if isinstance(given, str | os.PathLike) and os.path.isfile(given):
        folder = os.path.dirname(os.path.abspath(given))
        if os.path.isfile(os.path.join(folder, "tokenizer_config.json")):
            tokenizer = _loaded(folder)
    if not getattr(tokenizer, "chat_template", None):
        raise EttapError(
            "This tokenizer has no chat template. Give its Hugging Face name, or its folder with "
            "tokenizer_config.json; or leave out --chat (chat=), and spell the turn out."
        )
    turns = [{"role": "user", "content": text}]
    return str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))


def _loaded(name: str) -> Any:
    try:
        if name.endswith(".json") and os.path.isfile(name):
            from tokenizers import Tokenizer

            return Tokenizer.from_file(name)
        if os.path.isfile(name):
            from pytorch_tokenizers import get_tokenizer

            return get_tokenizer(name)
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise EttapError(
            f"The tokenizer {name!r} cannot be loaded ({first_line(error)}). Give its "
            "tokenizer.json or tokenizer.model; or, with transformers, its folder or name."
        ) from error


@dataclass(frozen=True)
class Interface:
    """What a language model takes: tokens, and perhaps their positions, a mask and their types."""

    slots: Sequence[Slot]
    roles: Sequence[str]

    @staticmethod
    def of(slots: Sequence[Slot]) -> "Interface | None":
        if not slots or slots[0].dtype not in _INTEGERS or len(slots[0].sizes) != 2:
            return None
        roles = ["tokens"]
        for slot in slots[1:]:
            named = (role for word, role in _ROLES.items() if word in slot.name)
            by_shape = "position" if slot.dtype in _INTEGERS and len(slot.sizes) < 2 else ""
            roles.append("fixed" if slot.fixed else by_shape or next(named, ""))
        return Interface(slots, roles) if all(roles) else None

    @property
    def lengths(self) -> range:
        return self.slots[0].sizes[1]

    def call(self, tokens: Sequence[int], start: int) -> Call:
        """Padded on the right, if the model takes no fewer."""
        padding = [0] * max(0, self.lengths.start - len(tokens))
        rows = {
            "tokens": [*tokens, *padding],
            "mask": [1] * len(tokens) + padding,
            "type": [0] * len(tokens) + padding,
            "position": list(range(start, start + len(tokens) + len(padding))),
        }

        def value(slot: Slot, role: str) -> Any:
            if role == "fixed":
                return slot.fixed[0]
            row = torch.tensor(rows[role], dtype=slot.dtype)
            if not slot.sizes:
                return row[0]
            row = row if len(row) in slot.sizes[-1] else row[:1]  # Only where the tokens begin.
            return row.expand(*(max(1, size.start) for size in slot.sizes[:-1]), -1).contiguous()

        return list(map(value, self.slots, self.roles))


def likeliest(outputs: Sequence[Any], position: int) -> int:
    """The token that follows the one at this position of a call."""
    logits = outputs[0]
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.dim() < 2:
        raise EttapError(
            "A prompt needs a model whose first output is logits. Give inputs instead."
        )
    row = logits[0] if logits.dim() == 2 else logits[0, min(position, logits.shape[1] - 1)]
    return int(row.argmax())


@dataclass(frozen=True)
class Prompt:
    """A prompt and its continuation by the reference, whose tokens every run is fed."""

    text: str
    tokenizer: Tokenizer
    against: str
    given: tuple[int, ...]
    new: tuple[int, ...]
    places: tuple[tuple[int, int], ...]
    """For each new token, the call and the position whose logits choose it."""

    def continued(self, results: Sequence[Sequence[Any]]) -> Continuation:
        def piece(before: Sequence[int], token: int) -> str:
            """Alone, a token would lose the space in front of it."""
            texts = [self.tokenizer.decode([*self.given, *before, *end]) for end in ([], [token])]
            return texts[1][len(texts[0].rstrip("\ufffd")) :] or f"<{token}>"

        pieces = tuple(piece(self.new[:index], token) for index, token in enumerate(self.new))
        for index, (call, position) in enumerate(self.places):
            if (token := likeliest(results[call], position)) != self.new[index]:
                instead = piece(self.new[:index], token)
                return Continuation(self.text, self.against, pieces, index, instead)
        return Continuation(self.text, self.against, pieces)
