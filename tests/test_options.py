"""No option is ignored: each is used, or refused with an error that names it."""

import inspect
import re

import pytest
import torch
import typer
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

import ettap
from ettap import api, metrics
from ettap.cli import app
from ettap.jobs.job import Options
from ettap.options import OPTIONS, Request, refuse_unused
from ettap.search import schedule
from tests.recording.test_inputs import Encoder, tokenizer
from tests.support.lowering import lower
from tests.support.nets import mlp
from tests.test_cli import command

FUNCTIONS = (api.diagnose, api.fix, api.ablate, api.extract, api.repro, api.lower, ettap.analyze)
REQUIRED = {"model", "nodes", "folder", "etrecord", "pte", "app"}
OF_THE_COMMAND_LINE = {"json", "html", "csv", "markdown", "all_rows", "verbose", "save", "out"}
TARGET = {"metric": metrics.sqnr, "min_score": 20}


def arguments_of(function):
    names = set(inspect.signature(function).parameters) - REQUIRED
    return names - {"options"} | (Options.__optional_keys__ if "options" in names else set())


def test_every_option_has_a_rule_and_every_rule_an_option():
    assert set().union(*map(arguments_of, FUNCTIONS)) == OPTIONS.keys()
    for function in FUNCTIONS:
        usable = {name for name, rule in OPTIONS.items() if function.__name__ in rule.commands}
        assert arguments_of(function) - Options.__optional_keys__ <= usable
        assert usable <= arguments_of(function)


def test_every_flag_is_an_option_that_its_command_uses():
    commands, seen = typer.main.get_command(app).commands, set()
    for name in {function.__name__ for function in FUNCTIONS} & commands.keys():
        flags = {option.name for option in commands[name].params} - OF_THE_COMMAND_LINE - REQUIRED
        usable = {
            rule.flag.name or option
            for option, rule in OPTIONS.items()
            if name in rule.commands and rule.flag
        }
        assert flags - {"force"} == usable, name
        seen |= flags
    assert all(name in seen for name, rule in OPTIONS.items() if rule.flag and not rule.flag.name)


@pytest.mark.parametrize("function", FUNCTIONS[:-1], ids=lambda function: function.__name__)
def test_an_option_of_other_functions_is_refused_with_their_names(function, tmp_path):
    own = {"extract": {"nodes": bool}, "repro": {"folder": tmp_path}, "lower": {"etrecord": "r"}}
    foreign = [name for name, rule in OPTIONS.items() if function.__name__ not in rule.commands]
    assert foreign
    for name in foreign:
        said = f"cannot use {name}=.* It is for {OPTIONS[name].commands[0]}"
        with pytest.raises(ettap.EttapError, match=said):
            function(*mlp(), **own.get(function.__name__, {}), **{name: 7})


@pytest.mark.parametrize(
    ("function", "options", "void", "cure"),
    [
        ("diagnose", {}, {"calibration": []}, {"quantize": "int8"}),
        ("diagnose", {"quantize": "8da4w"}, {"calibration": []}, {"quantize": "int8"}),
        ("diagnose", {"quantize": "dynamic"}, {"calibration": []}, {"quantize": "16a4w"}),
        ("diagnose", {}, {"tokenizer": "t"}, {"prompt": "a"}),
        ("diagnose", {}, {"new_tokens": 3}, {"prompt": "a"}),
        ("diagnose", {"taps": bool}, {"tap_budget": 9}, {"taps": None}),
        ("diagnose", {"recipe": "r"}, {"quantize": "int8"}, {"recipe": None}),
        ("diagnose", {}, {"samples": []}, TARGET),
        ("ablate", {}, {"metric": metrics.kl}, {"min_score": -1}),
        ("fix", {"quantize": "int8"}, {"evaluate": (len, len)}, {"max_drop": 1}),
        ("fix", TARGET, {"journal": "j"}, {"quantize": "int8"}),
        ("fix", {"quantize": "int8"}, {"executor": "e"}, TARGET),
        ("fix", {"quantize": "int8", **TARGET}, {"workers": 2}, {"executor": "e"}),
        ("fix", {}, {"check_fidelity": False}, {"check_fidelity": True}),
        ("ablate", {}, {"shipped": "m.pte"}, {"shipped": None}),
    ],
)
def test_an_option_that_is_void_beside_the_others_is_refused(function, options, void, cure):
    with pytest.raises(ettap.EttapError, match=f"{next(iter(void))}="):
        getattr(ettap, function)(*mlp(), **options, **void)
    refuse_unused(Request(function, options | void | cure))


def test_what_the_model_has_decided_is_refused():
    model, inputs = mlp()
    program = torch.export.export(model, inputs)
    with ettap.capture() as captured:
        lower(model, inputs)

    for function, given, options, said in [
        (ettap.diagnose, program, {"dynamic_shapes": (None,)}, "dynamic_shapes= is for a module"),
        (ettap.diagnose, program, {"lowering": 1}, "picks one of"),
        (ettap.diagnose, captured, {"calibration": [inputs]}, "has decided it"),
        (ettap.fix, captured, {"journal": "j", **TARGET}, "can quantize again"),
    ]:
        with pytest.raises(ettap.EttapError, match=said):
            function(given, inputs, **options)


@pytest.mark.backends
def test_a_backend_beside_anothers_partitioner_is_refused():
    pytest.importorskip("coremltools")
    with pytest.raises(ettap.EttapError, match="names another backend"):
        ettap.diagnose(*mlp(), backend="coreml", partitioner=XnnpackPartitioner())


def test_analyze_refuses_a_debug_buffer_without_its_dump():
    with pytest.raises(ettap.EttapError, match=r"debug_buffer=.* etdump="):
        ettap.analyze("m.etrecord", outputs="m.run", debug_buffer="m.bin")


@pytest.mark.slow
def test_ablate_without_the_cache_keeps_no_journal_there(monkeypatch):
    monkeypatch.setattr(schedule, "cache_folder", lambda: pytest.fail("The cache was used."))
    options = {"backend": "xnnpack", "partitioner": XnnpackPartitioner(), "workers": 1}

    assert ettap.ablate(*mlp(), cache=False, **options).verdict == "healthy"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("fix m.pt2 --shipped m.pte", "fix has no option --shipped. It is for diagnose."),
        ("show r.json --threshold 3", "It is for diff."),
        ("show r.json --nothing", "No such option"),
        ("diagnose --new-tokens 3 -- python absent.py", "(--new-tokens) is for prompt="),
        ("lower --pte m --etrecord r --quantize int8 -- python absent.py", "has decided it"),
        ("fix --dask nowhere -- python absent.py", "(--dask) is for ablate"),
        ("build-runner --out a --sources b", "--out names none"),
        ("check-backend xnnpack --backend qnn", "Give one of the two"),
    ],
)
def test_a_flag_that_cannot_be_used_ends_the_command_before_any_work(words, said):
    result = command(*words.split())

    assert result.exit_code == 2
    assert said in " ".join(re.sub("[│|]", "", result.output).split())


def test_inputs_that_a_prompt_would_replace_are_refused():
    inputs = (torch.zeros(1, 6, dtype=torch.long), torch.ones(1, 6, dtype=torch.long))
    program, options = torch.export.export(Encoder(), inputs), {"tokenizer": tokenizer()}

    with pytest.raises(ettap.EttapError, match=r"inputs=.* prompt= takes its place"):
        ettap.diagnose(program, inputs, prompt="w1 w2", **options)
    assert ettap.diagnose(program, prompt="w1 w2", **options).text.tokens
