import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.etrecord.arguments import for_program
from tests.support.lowering import lower
from tests.support.nets import Function, mlp

WORDS = 40


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.eval()

    def forward(self, input_ids, attention_mask):
        return self.head((self.embed(input_ids) * attention_mask[..., None]).cumsum(1))


class Decoder(Encoder):
    """The same, with a cache."""

    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)
        self.register_buffer("cache", torch.zeros(1, 32, 8))

    def forward(self, tokens, input_pos):
        self.cache[:, input_pos] = self.embed(tokens)
        return self.head(self.cache.cumsum(1)[:, input_pos])


def tokenizer():
    made = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made


def greedy(model, tokens, count):
    for _ in range(count):
        logits = model.head(model.embed(torch.tensor(tokens)).sum(0))
        tokens = [*tokens, int(logits.argmax())]
    return tuple(f" w{token}" for token in tokens[-count:])


@pytest.fixture(scope="module")
def nested():
    class Model(nn.Module):
        def forward(self, a, b, *, c, d):
            return a - b["p"] * b["q"] + c / d

    x = [torch.zeros(1) for _ in range(5)]
    return torch.export.export(Model(), (x[0], {"p": x[1], "q": x[2]}), {"c": x[3], "d": x[4]})


@given(st.permutations("abcd"), st.permutations("pq"), st.booleans())
def test_what_has_a_name_goes_by_its_name(nested, outer, inner, as_keywords):
    values = {key: torch.full((1,), float(index)) for index, key in enumerate("apqcd")}
    values["b"] = {key: values[key] for key in inner}
    named = {key: values[key] for key in outer}
    keywords = {key: value for key, value in named.items() if key in "cd"}

    arguments = (named,) if as_keywords else ((named["a"], named["b"]), keywords)

    assert list(map(float, *for_program(nested, *arguments))) == [0, 1, 2, 3, 4]


def test_wrong_keys_are_refused(nested):
    x = torch.zeros(1)
    for inputs in ({"a": x, "c": x, "d": x}, (x, {"p": x, "r": x}, x, x)):
        with pytest.raises(ettap.EttapError, match="Give them by those names"):
            for_program(nested, inputs)


@pytest.mark.parametrize("form", [list, numpy.array, torch.tensor])
def test_a_tokenizers_outputs_are_inputs(form):
    def encoded(*tokens):
        rows = {"token_type_ids": [0] * 3, "attention_mask": [1, 1, 0], "input_ids": list(tokens)}
        return {key: row if form is list else form([row]) for key, row in rows.items()}

    report = ettap.diagnose(Encoder(), [encoded(3, 9, 0), encoded(7, 1, 0)], check_fidelity=False)

    assert (report.verdict, report.calls) == ("healthy", 2)


@pytest.mark.parametrize("longest, calls", [(1, 3 + 4), (2, 2 + 4), (16, 1 + 4)])
def test_a_prompt_is_prefilled_as_the_program_allows_and_then_decoded(longest, calls):
    model, length = Decoder(), torch.export.Dim("length", max=longest) if longest > 1 else None
    inputs = (torch.zeros(1, min(2, longest), dtype=torch.long), torch.arange(min(2, longest)))
    with ettap.capture() as captured:
        lower(model, inputs, dynamic_shapes=length and ({1: length}, {0: length}))

    report = ettap.diagnose(captured, prompt="w3 w20 w7", tokenizer=tokenizer(), new_tokens=5)

    assert (report.verdict, report.calls) == ("healthy", calls), report
    assert (report.text.tokens, report.text.departs_at) == (greedy(model, [3, 20, 7], 5), None)


def test_the_report_says_where_the_text_departs(tmp_path):
    model, inputs = Encoder(), (torch.zeros(1, 12, dtype=torch.long),) * 2
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    fault = Fault("head", size=-0.99)
    with planted(fault):
        program = lower(model, inputs := tuple(map(torch.clone, inputs)))
        report = ettap.diagnose(
            model, inputs, prompt="w3 w20", tokenizer=tmp_path / "tokenizer.json"
        )
    tokens = [3, 20, *(int(word[2:]) for word in greedy(model, [3, 20], 8))]
    (logits,) = ettap.run(program, (torch.tensor([[*tokens, 0, 0]]), torch.ones_like(inputs[0])))
    got = logits[0, 1:9].argmax(1).tolist()
    first = next(index for index in range(8) if got[index] != tokens[2 + index])

    assert (report.text.departs_at, report.text.instead) == (first, f" w{got[first]}")
    assert f"first departs at new token {first + 1}" in str(report)
    report.to_json(tmp_path / "r.json")
    assert ettap.Report.load(tmp_path / "r.json").text == report.text


def test_a_prompt_that_cannot_be_used_says_why():
    tokens = (torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 2, dtype=torch.long))
    ids = Function(lambda self, x: x + 1), tokens[:1]
    for case, options, message in [
        (mlp(), {"tokenizer": tokenizer()}, "takes a batch of tokens"),
        ((Encoder(), tokens), {}, "--tokenizer"),
        ((Encoder(), tokens), {"tokenizer": tokenizer(), "prompt": "w1 w2 w3"}, "from 1 to 2"),
        (ids, {"tokenizer": tokenizer()}, "logits"),
    ]:
        with pytest.raises(ettap.EttapError, match=message):
            ettap.diagnose(*case, **{"prompt": "w1", **options})
