"""The table of where each option has an effect. Anywhere else it is an error.

It imports no torch, so the command line can ask it before the user's export command has run.
"""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ettap.errors import EttapError

ModelKind = Literal["module", "program", "capture"]


@dataclass(frozen=True)
class Request:
    """A function's name, and the options that it was given. One that is None counts as absent.

    What only the prepared model can tell is at first assumed to be in the options' favour.
    """

    command: str
    options: Mapping[str, Any]
    model: ModelKind = "module"
    can_quantize_again: bool = True
    prompt_feeds_every_method: bool = False
    partitioner_is_of_the_backend: bool = True

    def has(self, *names: str) -> bool:
        """Whether any of these is given."""
        return any(self.options.get(name) is not None for name in names)


@dataclass(frozen=True)
class Void:
    """A combination in which an option would do nothing."""

    when: Callable[[Request], bool]
    reason: str
    """It follows the option's name in the error, and gives the way out."""


class Rule:
    """The functions that use an option, and the combinations in which even they cannot."""

    def __init__(self, commands: tuple[str, ...], *voids: Void, flag: bool | str = True) -> None:
        """`flag` is whether the command line has the option, or else its other name there."""
        self.commands, self.voids, self.flag = commands, voids, flag


def is_calibrated(quantize: Any) -> bool:
    """False for a recipe whose activations are dynamic, such as "dynamic_int8" or "8da4w"."""
    return not (isinstance(quantize, str) and re.search(r"dynamic|^\d+da", quantize.lower()))


def _without(*names: str, reason: str) -> Void:
    return Void(lambda request: not request.has(*names), reason)


def _beside(name: str, reason: str) -> Void:
    return Void(lambda request: request.has(name), reason)


def _has_target(request: Request) -> bool:
    return request.has("min_score", "max_drop")


def _has_held_out_loop(request: Request) -> bool:
    return isinstance(loops := request.options["evaluate"], tuple | list) and len(loops) == 2


def _searches_precisions(request: Request) -> bool:
    is_quantized = request.has("quantize", "recipe") or request.model == "capture"
    can = request.command == "fix" and is_quantized and request.can_quantize_again
    return can and _has_target(request)


def _quantizes_nothing(request: Request) -> bool:
    recipe = request.options.get("recipe")
    return not (request.has("quantize") or getattr(recipe, "quantization_recipe", recipe))


def _exports_nothing(request: Request) -> bool:
    """A program is exported again once it is quantized, and so is its float model."""
    return request.model == "program" and not request.has("quantize", "reference")


_RUN = ("diagnose", "fix", "ablate", "extract", "repro")
_BUILD = (*_RUN, "lower")
_TAP = ("diagnose", "fix", "extract", "repro", "lower")
_JUDGE = ("diagnose", "fix", "ablate", "repro")
_DIAGNOSE = ("diagnose", "fix", "repro")
_SEARCH = ("fix", "ablate")

_OF_THE_SEARCH = (
    "fix's search for a mix of precisions. That needs min_score= or max_drop=, and a model that "
    "ettap can quantize again: by quantize=, or as a watched export did after training."
)
_BY_THE_EXPORT = Void(
    lambda request: request.model == "capture",
    "is for a module or an exported program; a watched export has decided it itself. Leave it out.",
)
_DECIDED = (_BY_THE_EXPORT, _beside("recipe", "is decided by recipe=. Leave out one of the two."))
_FOR_A_PROMPT = _without("prompt", reason="is for prompt=. Pass that too.")
_NEEDS_A_SCORE = _without(
    "metric",
    "evaluate",
    reason="needs a metric=: a function f(reference, actual) -> float, such as "
    "ettap.metrics.top1. Or pass evaluate=.",
)
_BY_THE_LOOP = _beside(
    "evaluate",
    "is not used by evaluate=, which brings its own score and data. Leave out metric= and "
    "samples=.",
)
_SCORE_IS_UNSEEN = Void(
    lambda request: request.command in ("ablate", "repro") and not _has_target(request),
    "decides nothing here without a target. Add min_score=, or see the score with diagnose.",
)
_NO_SEARCH = Void(
    lambda request: request.command == "fix" and not _searches_precisions(request),
    f"is for ablate, and for {_OF_THE_SEARCH}",
)

RULES = {
    # The model and its lowering.
    "backend": Rule(
        _BUILD,
        Void(
            lambda request: not request.partitioner_is_of_the_backend,
            "names another backend than that of partitioner=. Leave out one of the two.",
        ),
    ),
    "chip": Rule(_BUILD),
    "method": Rule(_BUILD),
    "partitioner": Rule(_BUILD, *_DECIDED, flag=False),
    "transform_passes": Rule(_BUILD, *_DECIDED, flag=False),
    "compile_config": Rule(_BUILD, *_DECIDED, flag=False),
    "backend_config": Rule(_BUILD, *_DECIDED, flag=False),
    "first_output_only": Rule(_BUILD, *_DECIDED, flag=False),
    "recipe": Rule(_BUILD, _BY_THE_EXPORT, flag=False),
    "dynamic_shapes": Rule(
        _BUILD,
        _BY_THE_EXPORT,
        Void(
            _exports_nothing,
            "is for a module; an exported program has its shapes already. Leave it out, or export "
            "the model again with it.",
        ),
        flag=False,
    ),
    "lowering": Rule(
        _BUILD,
        Void(
            lambda request: request.model != "capture",
            "picks one of a command's or a capture's lowerings. Leave it out.",
        ),
    ),
    "quantize": Rule(_BUILD, *_DECIDED),
    "calibration": Rule(
        _BUILD,
        _BY_THE_EXPORT,
        Void(_quantizes_nothing, "is for quantize=, or a recipe= that quantizes. Pass that too."),
        Void(
            lambda request: not is_calibrated(request.options.get("quantize")),
            'is for static activations, as of quantize="int8". This recipe finds their ranges in '
            "each call, so leave it out.",
        ),
    ),
    # Its inputs.
    "inputs": Rule(
        _BUILD,
        Void(
            lambda request: (
                request.prompt_feeds_every_method
                and request.model != "module"
                and not request.has("quantize", "recipe")
            ),
            "would not be run: prompt= takes its place, and this model is exported already. Leave "
            "out one of the two.",
        ),
    ),
    "kwargs": Rule(_BUILD, flag=False),
    "prompt": Rule(_BUILD),
    "tokenizer": Rule(_BUILD, _FOR_A_PROMPT),
    "new_tokens": Rule(_BUILD, _FOR_A_PROMPT),
    # Taps.
    "taps": Rule(_TAP, flag=False),
    "tap_budget": Rule(
        _TAP, _beside("taps", "thins only the default taps. Leave it out, or leave out taps=.")
    ),
    "check_fidelity": Rule(("diagnose", "repro")),
    # Where and how often it runs.
    "runner": Rule(_RUN),
    "device": Rule(_RUN),
    "simulate": Rule(_RUN),
    "timeout": Rule(_RUN),
    "repeat": Rule(_DIAGNOSE),
    "shipped": Rule(("diagnose",)),
    "device_outputs": Rule(("diagnose",)),
    # What is right.
    "precision": Rule((*_JUDGE, "analyze")),
    "atol": Rule((*_JUDGE, "analyze")),
    "rtol": Rule((*_JUDGE, "analyze")),
    "reference": Rule((*_DIAGNOSE, "analyze")),
    "metric": Rule((*_JUDGE, "analyze"), _BY_THE_LOOP, _SCORE_IS_UNSEEN),
    "samples": Rule(_DIAGNOSE, _BY_THE_LOOP, _NEEDS_A_SCORE),
    "evaluate": Rule(
        _DIAGNOSE,
        _SCORE_IS_UNSEEN,
        Void(
            lambda request: _has_held_out_loop(request) and not _searches_precisions(request),
            f"is a pair, whose second scores held-out data only after {_OF_THE_SEARCH} Otherwise "
            "give one function.",
        ),
    ),
    "min_score": Rule((*_JUDGE, "analyze"), _NEEDS_A_SCORE),
    "max_drop": Rule(
        _JUDGE,
        _NEEDS_A_SCORE,
        _beside("min_score", "stands in place of min_score=. Give one of the two."),
    ),
    # Searches.
    "executor": Rule(_SEARCH, _NO_SEARCH, flag="dask"),
    "journal": Rule(_SEARCH, _NO_SEARCH),
    "workers": Rule(
        _SEARCH,
        _NO_SEARCH,
        Void(
            lambda request: request.command == "fix" and not request.has("executor"),
            "is for ablate; in fix it is for executor= (--dask). Pass that too.",
        ),
    ),
    # What comes out.
    "overlay": Rule(("diagnose", "analyze")),
    "call": Rule(("extract",), flag=False),
    "random_weights": Rule(("repro",)),
    "force": Rule(("repro", "lower")),
    "progress": Rule(_BUILD, flag=False),
    "cache": Rule(_BUILD),
    # The run that is analyzed.
    "etdump": Rule(("analyze",)),
    "outputs": Rule(("analyze",)),
    "debug_buffer": Rule(
        ("analyze",), _without("etdump", reason="holds the tensors of etdump=. Pass that too.")
    ),
}

FIXED: dict[str, dict[str, Any]] = {
    "fix": {"check_fidelity": True},
    "ablate": {"check_fidelity": False, "repeat": 1},
    "extract": {"check_fidelity": False, "repeat": 1},
    "lower": {"check_fidelity": False},
}
"""The values that a function always works with. To ask for one of them is no error."""


def _asks_for_nothing(name: str, request: Request) -> bool:
    usual = {"first_output_only": False, **FIXED.get(request.command, {})}
    usual |= {"workers": 1} if request.command == "fix" else {}
    return not request.has(name) or (name in usual and request.options[name] == usual[name])


def refusal(name: str, request: Request) -> str | None:
    """The error for an option that the request cannot use."""
    if (rule := RULES.get(name)) is None:
        usable = [each for each in RULES if request.command in RULES[each].commands]
        near = difflib.get_close_matches(name, usable, n=3, cutoff=0)
        return f"There is no option {name}=. The nearest are: {', '.join(near)}."
    if _asks_for_nothing(name, request):
        return None
    flag = name.replace("_", "-") if rule.flag is True else rule.flag
    spelled = f"{name}= (--{flag})" if flag else f"{name}="
    if request.command not in rule.commands:
        return f"{request.command} cannot use {spelled}. It is for {listed(*rule.commands)}."
    return next((f"{spelled} {void.reason}" for void in rule.voids if void.when(request)), None)


def refuse_unused(request: Request) -> None:
    """Raises an `EttapError` that names every option which would have no effect."""
    if refusals := list(filter(None, (refusal(name, request) for name in request.options))):
        raise EttapError("\n".join(refusals))


def listed(*names: str) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
