"""The table of options: each one's flag, and where it has an effect. Anywhere else it is an error.

It imports no torch, so the command line can ask it before the user's export command has run.
"""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from ettap.errors import EttapError

ModelKind = Literal["module", "program", "capture", "file"]
"""The last two are recordings."""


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

    @property
    def is_recorded(self) -> bool:
        return self.model in ("capture", "file")

    def has(self, *names: str) -> bool:
        """Whether any of these is given."""
        return any(self.options.get(name) is not None for name in names)


@dataclass(frozen=True)
class Void:
    """A combination in which an option would do nothing."""

    when: Callable[[Request], bool]
    reason: str
    """It follows the option's name in the error, and gives the way out."""


class Topic(StrEnum):
    """A heading of `--help`, and of the reference. They come in this order."""

    COMMON = "Common options"
    QUANTIZATION = "Quantization"
    TARGET = "What is good enough"
    LANGUAGE = "Language models"
    DEVICE = "Devices and runners"
    RUN = "The files of a run"
    SEARCH = "Searches"
    REPORT = "Reports"
    ADVANCED = "Advanced"


@dataclass(frozen=True)
class Flag:
    """An option as the command line has it."""

    topic: Topic
    kind: Any
    """The type of its value. A list can be repeated."""
    help: str
    name: str = ""
    """If it is not the option's own."""
    limits: Mapping[str, Any] = field(default_factory=dict)


class Option:
    """An option: the functions that use it, when even they cannot, and its flag."""

    def __init__(self, commands: tuple[str, ...], *voids: Void, flag: Flag | None = None) -> None:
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
    is_quantized = request.has("quantize", "recipe") or request.is_recorded
    can = request.command == "fix" and is_quantized and request.can_quantize_again
    return can and (_has_target(request) or request.has("prompt", "text", "max_size"))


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
    "fix's search for a mix of precisions. That needs min_score=, max_drop=, max_size= or a "
    "prompt, and a model that ettap can quantize again: by quantize=, or as a watched export did "
    "after training."
)
_BY_THE_EXPORT = Void(
    lambda request: request.is_recorded,
    "is for a module or an exported program; a watched export has decided it itself. Leave it out.",
)
_DECIDED = (_BY_THE_EXPORT, _beside("recipe", "is decided by recipe=. Leave out one of the two."))
_FOR_A_PROMPT = _without("prompt", "text", reason="is for prompt= or text=. Pass that too.")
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

OPTIONS = {
    # The model and its lowering.
    "backend": Option(
        _BUILD,
        Void(
            lambda request: not request.partitioner_is_of_the_backend,
            "names another backend than that of partitioner=. Leave out one of the two.",
        ),
        flag=Flag(
            Topic.COMMON,
            str,
            "xnnpack (the default), qnn, coreml, coreai, vulkan, cortex-m; `ettap doctor` has all.",
        ),
    ),
    "chip": Option(
        _BUILD,
        flag=Flag(
            Topic.COMMON,
            str,
            "The chip to compile for, such as SM8750, ethos-u85-256 or cortex-m4.",
        ),
    ),
    "method": Option(_BUILD, flag=Flag(Topic.COMMON, str, "The one method to work on.")),
    "partitioner": Option(_BUILD, *_DECIDED),
    "transform_passes": Option(_BUILD, *_DECIDED),
    "compile_config": Option(_BUILD, *_DECIDED),
    "backend_config": Option(_BUILD, *_DECIDED),
    "first_output_only": Option(_BUILD, *_DECIDED),
    "recipe": Option(_BUILD, _BY_THE_EXPORT),
    "dynamic_shapes": Option(
        _BUILD,
        _BY_THE_EXPORT,
        Void(
            _exports_nothing,
            "is for a module; an exported program has its shapes already. Leave it out, or export "
            "the model again with it.",
        ),
    ),
    "lowering": Option(
        _BUILD,
        Void(
            lambda request: not request.is_recorded,
            "picks one of a recording's lowerings. Leave it out.",
        ),
        flag=Flag(Topic.ADVANCED, int, "Which of a recording's lowerings, counted from 1."),
    ),
    "trust": Option(
        _BUILD,
        Void(lambda request: request.model != "file", "is for a recording's file. Leave it out."),
        flag=Flag(Topic.ADVANCED, bool, "Run the code of a recording that another account made."),
    ),
    "quantize": Option(
        _BUILD,
        *_DECIDED,
        flag=Flag(
            Topic.QUANTIZATION,
            str,
            "Quantize the model with a recipe: on XNNPACK int8, dynamic_int8 or 8da4w.",
        ),
    ),
    "calibration": Option(
        _BUILD,
        _BY_THE_EXPORT,
        Void(_quantizes_nothing, "is for quantize=, or a recipe= that quantizes. Pass that too."),
        Void(
            lambda request: not is_calibrated(request.options.get("quantize")),
            'is for static activations, as of quantize="int8". This recipe finds their ranges in '
            "each call, so leave it out.",
        ),
        flag=Flag(
            Topic.QUANTIZATION, list[Path], "Inputs that calibrate --quantize: files, or a folder."
        ),
    ),
    # Its inputs.
    "inputs": Option(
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
        flag=Flag(
            Topic.COMMON,
            list[Path],
            "A .pt, .npy, .npz, .safetensors or raw .bin file, a picture, or a folder of those. "
            "Repeat it for more inputs or calls.",
        ),
    ),
    "kwargs": Option(_BUILD),
    "prompt": Option(
        _BUILD, flag=Flag(Topic.LANGUAGE, str, "The text that the model is to continue.")
    ),
    "text": Option(
        _DIAGNOSE,
        flag=Flag(Topic.LANGUAGE, Path, "A file on whose first 512 tokens the model is scored."),
    ),
    "tokenizer": Option(
        _BUILD,
        _FOR_A_PROMPT,
        flag=Flag(Topic.LANGUAGE, str, "The tokenizer's file, folder or Hugging Face name."),
    ),
    "chat": Option(
        _BUILD,
        _FOR_A_PROMPT,
        flag=Flag(
            Topic.LANGUAGE,
            bool,
            "Put --prompt into the tokenizer's chat template, as a user's turn.",
        ),
    ),
    "new_tokens": Option(
        _BUILD,
        _FOR_A_PROMPT,
        flag=Flag(Topic.LANGUAGE, int, "How many tokens follow --prompt. 8 by default."),
    ),
    # Taps.
    "taps": Option(_TAP),
    "tap_budget": Option(
        _TAP,
        _beside("taps", "thins only the default taps. Leave it out, or leave out taps=."),
        flag=Flag(
            Topic.ADVANCED,
            float,
            "The most MiB that the tapped values of one call may take. 512 by default.",
            limits={"min": 0, "max": 2**30},
        ),
    ),
    "check_fidelity": Option(
        ("diagnose", "repro"),
        flag=Flag(
            Topic.ADVANCED,
            bool,
            "Check that the taps change no output, with a build without them. On by default.",
        ),
    ),
    # Where and how often it runs.
    "runner": Option(
        _RUN,
        flag=Flag(
            Topic.DEVICE,
            str,
            "An ettap_runner, executor_runner or qnn_executor_runner. Or a command that runs "
            "{pte} on {inputs}, and writes {output}-N.bin.",
        ),
    ),
    "device": Option(
        _RUN,
        flag=Flag(
            Topic.DEVICE,
            str,
            "A phone: adb or adb:SERIAL. Or an emulated core: cortex-a53, cortex-a76, "
            "cortex-a710, or arm for all three.",
        ),
    ),
    "simulate": Option(
        _RUN,
        flag=Flag(
            Topic.DEVICE,
            bool,
            "Simulate the backend, such as Core ML. The default where its runtime is missing.",
        ),
    ),
    "timeout": Option(
        _RUN,
        flag=Flag(
            Topic.DEVICE, float, "The time limit of one run or trial, in seconds. 600 by default."
        ),
    ),
    "repeat": Option(
        _DIAGNOSE, flag=Flag(Topic.DEVICE, int, "How often each program is run. Twice by default.")
    ),
    "shipped": Option(
        ("diagnose",),
        flag=Flag(Topic.DEVICE, Path, "Also judge this .pte, which you have shipped."),
    ),
    "device_outputs": Option(
        ("diagnose",),
        flag=Flag(Topic.DEVICE, list[Path], "What a device gave for these inputs. Repeatable."),
    ),
    # What is right.
    "precision": Option(
        (*_JUDGE, "analyze"),
        flag=Flag(
            Topic.ADVANCED,
            str,
            "What the delegates compute in, if ettap cannot tell: fp32, fp16 or bf16.",
        ),
    ),
    "atol": Option(
        (*_JUDGE, "analyze"),
        flag=Flag(Topic.TARGET, float, "Absolute tolerance that the outputs must meet."),
    ),
    "rtol": Option(
        (*_JUDGE, "analyze"),
        flag=Flag(Topic.TARGET, float, "Relative tolerance that the outputs must meet."),
    ),
    "reference": Option(
        (*_DIAGNOSE, "analyze"),
        flag=Flag(
            Topic.QUANTIZATION, str, "The float model of a quantized one: a .pt2 or a factory."
        ),
    ),
    "metric": Option(
        (*_JUDGE, "analyze"),
        _BY_THE_LOOP,
        _SCORE_IS_UNSEEN,
        flag=Flag(
            Topic.TARGET,
            str,
            "sqnr, cosine, top1, kl, or package.module:function of (reference, actual).",
        ),
    ),
    "samples": Option(
        _DIAGNOSE,
        _BY_THE_LOOP,
        _NEEDS_A_SCORE,
        flag=Flag(
            Topic.TARGET, list[Path], "A folder or file of inputs that --metric is taken over."
        ),
    ),
    "evaluate": Option(
        _DIAGNOSE,
        _SCORE_IS_UNSEEN,
        Void(
            lambda request: _has_held_out_loop(request) and not _searches_precisions(request),
            f"is a pair, whose second scores held-out data only after {_OF_THE_SEARCH} Otherwise "
            "give one function.",
        ),
        flag=Flag(
            Topic.TARGET,
            list[str],
            "file.py:function that scores a callable which is the model. For fix, a second "
            "--evaluate scores held-out data.",
        ),
    ),
    "min_score": Option(
        (*_JUDGE, "analyze"),
        _NEEDS_A_SCORE,
        flag=Flag(Topic.TARGET, float, "The least score of --metric that passes."),
    ),
    "max_drop": Option(
        _JUDGE,
        _NEEDS_A_SCORE,
        _beside("min_score", "stands in place of min_score=. Give one of the two."),
        flag=Flag(Topic.TARGET, float, "How far the score may lie below the float model's."),
    ),
    "max_kl": Option(
        _DIAGNOSE,
        _FOR_A_PROMPT,
        flag=Flag(
            Topic.LANGUAGE,
            float,
            "The most KL divergence that a language model may have. 0.5 by default.",
        ),
    ),
    "max_size": Option(
        ("fix",),
        flag=Flag(
            Topic.TARGET, str, "Find the best score whose .pte has at most this size, such as 6MiB."
        ),
    ),
    # Searches.
    "executor": Option(
        _SEARCH,
        _NO_SEARCH,
        flag=Flag(Topic.SEARCH, str, "The address of a Dask scheduler of yours.", "dask"),
    ),
    "journal": Option(
        _SEARCH, _NO_SEARCH, flag=Flag(Topic.SEARCH, Path, "Keep the finished trials in this file.")
    ),
    "workers": Option(
        _SEARCH,
        _NO_SEARCH,
        Void(
            lambda request: request.command == "fix" and not request.has("executor"),
            "is for ablate; in fix it is for executor= (--dask). Pass that too.",
        ),
        flag=Flag(Topic.SEARCH, int, "How many trials run at once."),
    ),
    # What comes out.
    "overlay": Option(
        ("diagnose", "analyze"),
        flag=Flag(Topic.REPORT, Path, "A folder for Model Explorer's graph and colours."),
    ),
    "call": Option(("extract",)),
    "random_weights": Option(
        ("repro",),
        flag=Flag(
            Topic.COMMON, bool, "Write random weights and inputs, not the real ones. On by default."
        ),
    ),
    "force": Option(("repro", "lower")),
    "progress": Option(_BUILD),
    "cache": Option(
        _BUILD,
        flag=Flag(
            Topic.ADVANCED,
            bool,
            "Use and keep builds and recordings in the user's cache. On by default.",
        ),
    ),
    # The run that is analyzed.
    "etdump": Option(("analyze",), flag=Flag(Topic.RUN, Path, "The run's ETDump.")),
    "outputs": Option(
        ("analyze",),
        flag=Flag(
            Topic.RUN,
            Path,
            "In place of an ETDump and its buffer: the file with its outputs and taps.",
        ),
    ),
    "debug_buffer": Option(
        ("analyze",),
        _without("etdump", reason="holds the tensors of etdump=. Pass that too."),
        flag=Flag(Topic.RUN, Path, "The run's debug buffer."),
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
    usual = {"first_output_only": False, "trust": False, **FIXED.get(request.command, {})}
    usual |= {"workers": 1} if request.command == "fix" else {}
    return not request.has(name) or (name in usual and request.options[name] == usual[name])


def refusal(name: str, request: Request) -> str | None:
    """The error for an option that the request cannot use."""
    if (rule := OPTIONS.get(name)) is None:
        usable = [each for each in OPTIONS if request.command in OPTIONS[each].commands]
        near = difflib.get_close_matches(name, usable, n=3, cutoff=0)
        return f"There is no option {name}=. The nearest are: {', '.join(near)}."
    if _asks_for_nothing(name, request):
        return None
    flag = rule.flag and (rule.flag.name or name.replace("_", "-"))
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
