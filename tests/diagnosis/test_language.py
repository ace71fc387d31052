"""A language model: how it is fed, and the answer in its own terms."""

import copy
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.eager.interpreter import Interpreter
from ettap.measure.language_parts import roles_in
from ettap.measure.scoring import in_pytorch
from ettap.model.feeders import feeder_of
from ettap.passes.graph.nodes import module_of, op_name
from tests.recording.test_inputs import tokenizer
from tests.support.language import WIDTH, WORDS, Model
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.slow

PROMPT = {"prompt": "w3 w20 w7 w9 w31", "tokenizer": tokenizer(), "new_tokens": 6}
TEXT = " ".join(f"w{i * i % WORDS}" for i in range(30))


def captured_with(model, widths=(4,), context=16):
    programs = {f"of_{n}": torch.export.export(model, model.example(n, context)) for n in widths}
    with ettap.capture() as captured:
        to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()]).to_executorch()
    return captured


def with_coarse_weights(model, name):
    spoiled = copy.deepcopy(model)
    weight = spoiled.get_submodule(name).weight
    weight.copy_(weight.mul(2).round().div(2))
    return spoiled


@cache
def fed(width, context):
    torch.manual_seed(0)
    model = Model()
    program = torch.export.export(model, example := model.example(width, context))
    return model, program, feeder_of(program, list(example), {})


@pytest.mark.quick
@settings(max_examples=25)
@given(
    st.sampled_from([(1, 12), (4, 12), (WIDTH, 2 * WIDTH)]),  # In the last, all sizes are alike.
    st.lists(st.integers(0, WORDS - 1), min_size=2, max_size=9),
    st.integers(1, 8),
)
def test_a_cache_that_is_fed_in_steps_gives_the_logits_of_the_whole_text(sizes, tokens, prompt):
    (model, program, feeder), prompt = fed(*sizes), min(prompt, len(tokens))
    decoded = (range(position, position + 1) for position in range(prompt, len(tokens)))

    logits = feeder.logits(in_pytorch(program)(), tokens, [*feeder.spans(0, prompt), *decoded])

    torch.testing.assert_close(logits, model.logits(tokens), rtol=0, atol=1e-3)


@pytest.mark.quick
def test_each_node_has_its_role():
    graph = Interpreter(fed(4, 12)[1])
    roles = {(module_of(n), op_name(n)): role for n, role in reversed(roles_in(graph).items())}

    for place, role in {
        ("embed", "embedding"): "embedding",
        ("layers.1.attention.wq", "linear"): "attention's projections",
        ("layers.1.attention", "mul"): "rotary",
        ("layers.1.attention", "cat"): "cache",
        ("layers.1.attention", "matmul"): "attention's products",
        ("layers.1.attention", "add"): "mask and softmax",
        ("layers.1.ffn_norm", "layer_norm"): "norms",
        ("layers.1.mlp.1", "relu"): "feed-forward",
        ("layers.1", "add"): "residual",
        ("output", "linear"): "head",
    }.items():
        assert roles[place] == role, place


def test_prefill_reads_the_prompt_and_decode_writes_on_its_cache():
    model = Model()
    tokens = [3, 20, 7, 9, 31]
    for _ in range(6):
        tokens.append(int(model.logits(tokens)[-1].argmax()))

    report = ettap.diagnose(captured_with(model, (1, 4)), **PROMPT)
    with planted(Fault("layers.1.mlp.0", size=0.1)):
        faulty = ettap.diagnose(captured_with(model, (1, 4)), **PROMPT)

    assert_healthy(report)
    assert report.text.tokens == tuple(f" w{token}" for token in tokens[5:])
    assert (report.calls, report.language.top1, report.language.at_fault) == (6, 1, ())
    assert {(c.method, c.module) for c in faulty.culprits} == {
        (method, "layers.1.mlp.0") for method in ("of_1", "of_4")
    }
    assert faulty.language.at_fault == ("backend",)


@pytest.fixture(scope="module")
def lossy():
    torch.manual_seed(0)
    model = Model()
    model.layers[1].mlp[2].weight.mul_(4)
    return model, with_coarse_weights(model, "layers.1.mlp.2")


def test_a_large_loss_is_found_with_no_target_given_and_put_in_its_place(lossy, tmp_path):
    model, spoiled = lossy
    (tmp_path / "t.txt").write_text(TEXT)
    options = {"text": tmp_path / "t.txt", "tokenizer": tokenizer(), "reference": model}
    captured = captured_with(spoiled, context=32)

    report = ettap.diagnose(captured, **options)

    tokens, found = tokenizer().encode(TEXT).ids, report.language
    wanted, got = (each.logits(tokens).log_softmax(-1) for each in lossy)
    assert (found.tokens, found.over) == (30, "t.txt")
    assert found.kl == pytest.approx(float((wanted.exp() * (wanted - got)).sum(-1).mean()), 1e-3)
    assert found.top1 == pytest.approx(float((wanted.argmax(-1) == got.argmax(-1)).float().mean()))
    assert (named(report), found.at_fault) == (
        [("layers.1.mlp.2", "quantization")],
        ("quantization",),
    )
    assert {(p.role, p.block) for p in found.parts if p.kl > 1e-3} == {
        ("feed-forward", None),
        ("feed-forward", 1),
        (None, 1),
    }
    report.to_json(tmp_path / "r.json")
    assert ettap.Report.load(tmp_path / "r.json").language == found
    assert_healthy(ettap.diagnose(captured, max_kl=2 * found.kl, **options))


def test_too_few_tokens_prove_no_loss(lossy):
    model, spoiled = lossy
    options = {**PROMPT, "prompt": "w3", "new_tokens": 1, "max_kl": 1e-6, "reference": model}

    report = ettap.diagnose(captured_with(spoiled), **options)

    assert report.verdict == "inconclusive"
    assert "too few to be sure" in report.doubts[0]


def test_a_model_that_knows_nothing_is_not_healthy_for_its_small_divergence():
    model = Model(steepness=0.5)
    spoiled = copy.deepcopy(model)
    spoiled.output.weight.neg_()

    report = ettap.diagnose(captured_with(spoiled), reference=model, **PROMPT)

    assert report.language.kl < report.language.max_kl
    assert report.verdict == "inconclusive"


class Original(nn.Module):
    """What ettap uses of a model of transformers."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return SimpleNamespace(logits=self.model.logits(tokens[0].tolist())[None])

    def generate(self):
        raise NotImplementedError


def test_a_rewrite_before_the_export_shows_against_the_original_model():
    original, rewritten = Original(model := Model()), copy.deepcopy(model)
    rewritten.embed.weight.copy_(model.embed.weight.roll(1, 0))

    wrong = ettap.diagnose(captured_with(rewritten), reference=original, **PROMPT)

    assert (wrong.verdict, wrong.culprits, wrong.language.at_fault) == ("faulty", [], ("rewrites",))
    assert_healthy(ettap.diagnose(captured_with(model), reference=original, **PROMPT))


def test_a_text_gives_one_result_however_it_was_saved(lossy, tmp_path):
    (model, spoiled), file = lossy, tmp_path / "t.txt"
    options = {"text": file, "tokenizer": tokenizer(), "reference": model, "check_fidelity": False}
    captured, lines = captured_with(spoiled), "w1 w2 w3\nw4 caf\xe9 w5\n"

    def divergence(encoding, newline=None):
        file.write_text(lines, encoding, newline=newline)
        return ettap.diagnose(captured, new_tokens=1, **options).language.kl

    assert divergence("utf-8") == divergence("utf-8-sig", "\r\n") == divergence("utf-16")
    with pytest.raises(ettap.EttapError, match="Save it as UTF-8"):
        divergence("cp1252")
    file.write_text("\n")
    with pytest.raises(ettap.EttapError, match="is empty"):
        ettap.diagnose(captured, **options)


def test_fix_wins_the_predictions_back_with_no_target_given(tmp_path):
    model = Model(steepness=40)
    weight = model.layers[1].mlp[2].weight.mul_(4)
    model.layers[1].mlp[0].bias[0], weight[:, 0] = -100, 9  # A dead input, with huge weights.
    (tmp_path / "t.txt").write_text(TEXT)
    options = {"text": tmp_path / "t.txt", "tokenizer": tokenizer(), "quantize": "8da4w"}

    fix = ettap.fix(model, model.example(4, 32), **options)

    assert fix.verified, fix
    assert "layers.1.mlp.2" in (*fix.finer, *fix.in_float)
    assert fix.after.language.kl <= fix.before.language.max_kl < fix.before.language.kl
