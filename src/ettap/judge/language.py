"""Whether a language model has lost too much, and whose fault that is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ettap.noise.constants import SURE_BY, USELESS_DB
from ettap.report.types import Cause, Culprit, Kind, Language, Source

_SOURCES: dict[Kind, Source] = {
    "export": "rewrites",
    "pass": "rewrites",
    "quantization": "quantization",
    "backend": "backend",
    "kernel": "backend",
    "precision": "backend",
}
_GIVE_A_TEXT = "Give a longer text with --text (text=)"


def problems(found: Language) -> tuple[str, ...]:
    """It is too much only beyond the doubt that so few tokens leave."""
    if found.max_kl is None or not found.kl - SURE_BY * found.kl_error > found.max_kl:
        return ()
    return (
        f"predict other tokens than {found.against}: the KL divergence is {found.kl:.3g}, and "
        f"{found.max_kl:g} is too much",
    )


def doubts(found: Language) -> Iterator[str]:
    if found.max_kl is not None and found.kl > found.max_kl:
        yield (
            f"The KL divergence from {found.against} is {found.kl:.3g}, and {found.max_kl:g} is "
            f"too much; but {found.tokens} token(s) are too few to be sure. {_GIVE_A_TEXT}."
        )


def is_telling(found: Language) -> bool:
    """Random weights guess almost evenly, and then even garbage is at a small KL divergence."""
    return found.kl <= found.certainty * 10 ** (-USELESS_DB / 10)


def untelling(found: Language) -> str:
    return (
        f"The KL divergence from {found.against}, {found.kl:.3g}, is small, but so is what that "
        f"model knows: an even guess would have {found.certainty:.3g}. Are its weights random? Say "
        "what is good enough with --max-kl (max_kl=)."
    )


def largest_source(found: Language) -> Source:
    return max(found.sources, key=found.sources.__getitem__)


def with_blame(found: Language, culprits: Sequence[Culprit], causes: Sequence[Cause]) -> Language:
    named = [_SOURCES[culprit.kind] for culprit in culprits]
    named += ("quantization" for cause in causes if cause.kind == "cache_scales")
    unnamed = [largest_source(found)] * bool(problems(found))
    return replace(found, at_fault=tuple(dict.fromkeys(named or unnamed)))


def worst(by_method: Mapping[str, Language]) -> Language | None:
    if not by_method:
        return None
    name = max(by_method, key=lambda name: (bool(by_method[name].at_fault), by_method[name].kl))
    at_fault = dict.fromkeys(source for each in by_method.values() for source in each.at_fault)
    return replace(by_method[name], method=name, at_fault=tuple(at_fault))
