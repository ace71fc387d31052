"""A tokenizer of any library, which gives the tokens that ExecuTorch's runner would send."""

import copy
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ettap.errors import EttapError, first_line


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

        def decode(tokens: list[int]) -> str:
            """A model's vocabulary may be padded with tokens that stand for no text."""
            return str(found.decode([token for token in tokens if _is_known(found, token)]))

        return Tokenizer(encode, decode)


def _is_known(tokenizer: Any, token: int) -> bool:
    try:
        tokenizer.decode([token])
    except (IndexError, KeyError):
        return False
    return True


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
