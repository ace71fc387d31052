"""The values on the command line and in the environment that may be secrets."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

_SECRET_NAME = re.compile(r"token(?!i[sz]er|s)|secret|passw|credential|auth|key(?![a-z])", re.I)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]*[A-Za-z0-9]{14}[\w+=-]*")
_IN_A_URL = re.compile(r"://([^/@\s]+)@")
_SHORTEST = 6


def secrets_in(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """A value counts if its flag or variable is named like a secret's, or if it looks like a key.

    Others stay, since a model may be configured by them. The longest come first.
    """

    def named() -> Iterator[tuple[str, str]]:
        yield from variables.items()
        for before, word in zip(["", *words], words, strict=False):
            name, sign, value = word.partition("=")
            yield (name, value) if sign else (before if before.startswith("-") else "", word)

    found = set[str]()
    for name, value in named():
        found.update(_IN_A_URL.findall(value))
        is_secret = _SECRET_NAME.search(name) or _LOOKS_RANDOM.fullmatch(value)
        if is_secret and not (value.startswith("-") or os.path.exists(value)):
            found.add(value)
    return sorted((each for each in found if len(each) >= _SHORTEST), key=len, reverse=True)


def own_secrets() -> list[str]:
    return secrets_in([*sys.orig_argv, *sys.argv], os.environ)


def hidden(data: bytes, secrets: Sequence[str]) -> bytes:
    """With as many stars in place of each, so that a pickle stays valid."""
    for secret in map(os.fsencode, secrets):
        data = data.replace(secret, b"*" * len(secret))
    return data


def hidden_in(text: str, secrets: Sequence[str]) -> str:
    return os.fsdecode(hidden(os.fsencode(text), secrets))
