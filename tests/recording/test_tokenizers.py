"""A prompt gives the tokens that an app would send."""

import base64
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_tokenizers import CppTiktoken, get_tokenizer
from tokenizers import processors

import ettap
from ettap.model.tokenizer import Tokenizer
from tests.recording.test_inputs import WORDS, Encoder, tokenizer

TEMPLATE = "w1 {% for turn in messages %}w2 {{ turn.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %} w3{% endif %}"


def with_a_first_token():
    made = tokenizer()
    made.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    return made


@given(st.lists(st.integers(2, WORDS - 1), min_size=1, max_size=9), st.booleans())
def test_the_first_token_comes_once_and_the_rest_whole(words, is_spelt_out):
    made = with_a_first_token()
    made.enable_padding(length=6)
    made.enable_truncation(6)
    text = " ".join(f"w{word}" for word in [1] * is_spelt_out + words)

    assert Tokenizer.of(made).encode(text) == [1, *words]
    assert len(made.encode(text).ids) == 6


@pytest.mark.parametrize("load", [str, get_tokenizer])
def test_a_files_padding_and_truncation_are_ignored_as_by_the_runner(tmp_path, load):
    made, path = tokenizer(), str(tmp_path / "tokenizer.json")
    made.enable_padding(length=3)
    made.enable_truncation(3)
    made.save(path)

    encode = Tokenizer.of(load(path)).encode

    assert (encode("w5"), encode("w5 w6 w7 w8")) == ([5], [5, 6, 7, 8])


def test_a_special_token_is_one_token_as_for_the_runner(tmp_path):
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (path := tmp_path / "tokenizer.model").write_text("".join(lines))
    (runners := CppTiktoken()).load(str(path))
    text = "<|begin_of_text|>hi<|eot_id|>"

    assert Tokenizer.of(path).encode(text) == runners.encode(text, 0, 0)
    assert len(runners.encode(text, 0, 0)) == 4


@pytest.mark.exporters  # It needs transformers.
@pytest.mark.parametrize("name", ["tokenizer.json", "."])
def test_a_chat_is_a_turn_in_the_template(tmp_path, name):
    with_a_first_token().save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    case = Encoder(), tuple(torch.ones(1, 12, dtype=torch.long) for _ in range(2))
    options = {"tokenizer": tmp_path / name, "check_fidelity": False}

    chat = ettap.diagnose(*case, prompt="w7 w9", chat=True, **options)

    assert Tokenizer.of(tmp_path / name, is_chat=True).encode("w7 w9") == [1, 2, 7, 9, 3]
    assert chat.text.tokens == ettap.diagnose(*case, prompt="w2 w7 w9 w3", **options).text.tokens


def test_a_chat_without_a_template_says_where_one_is(tmp_path):
    tokenizer().save(str(path := tmp_path / "tokenizer.json"))

    with pytest.raises(ettap.EttapError, match=r"no chat template.*tokenizer_config\.json"):
        Tokenizer.of(path, is_chat=True).encode("w7")
