"""Models as people ship them: with state, dynamic shapes, several methods and real weights.

Each is diagnosed as it is, with the fidelity check, and then with a planted fault, without it.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

import ettap
from benchmarks import llama
from benchmarks.faults import Fault, planted
from benchmarks.meter import measured, warm_up
from benchmarks.models import MODELS, SENTENCE, FirstOutput, photos


@dataclass(frozen=True)
class Setting:
    model: Any
    inputs: Any
    fault: Fault
    """The one that is planted in it."""
    options: dict[str, Any] = field(default_factory=dict)
    """For `ettap.diagnose`."""


def _tokens(name: str) -> torch.Tensor:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")["input_ids"]


def distilgpt2(*, is_dynamic: bool = True, blocks: int = 6) -> Setting:
    """With static shapes it takes one token at a time."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, n_layer=blocks).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(model, 1, llama.CONTEXT).eval()
    calls = llama.steps(_tokens(name))
    if not is_dynamic:
        calls = [
            (token.view(1, 1), torch.tensor([i])) for i, token in enumerate(_tokens(name)[0, :4])
        ]
    length = torch.export.Dim("tokens", max=llama.CONTEXT - 1)
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    with torch.no_grad():
        exported = torch.export.export(
            cached,
            (),
            {"input_ids": calls[0][0], "cache_position": calls[0][1]},
            dynamic_shapes=shapes if is_dynamic else None,
            strict=True,
        )
    return Setting(exported, calls, Fault("model.transformer.h.3.mlp.c_fc"))


def _smollm2() -> Setting:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Setting(
        llama.pretrained(name),
        llama.calls(_tokens(name)),
        Fault("layers.17.feed_forward.w1", size=0.1),
        {**llama.OPTIONS, "quantize": "8da4w"},
    )


class _Whisper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.decoder, self.head = (
            model.model.encoder,
            model.model.decoder,
            model.proj_out,
        )

    def encode(self, features: torch.Tensor) -> Any:
        return self.encoder(features)[0]

    def decode(self, tokens: torch.Tensor, encoded: torch.Tensor) -> Any:
        return self.head(self.decoder(tokens, encoder_hidden_states=encoded, use_cache=False)[0])


def _whisper() -> Setting:
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    name = "openai/whisper-tiny"
    model = _Whisper(WhisperForConditionalGeneration.from_pretrained(name)).eval()
    processor = AutoProcessor.from_pretrained(name)
    time = torch.arange(48000) / 16000
    chirp = (0.3 * torch.sin(2 * torch.pi * (200 + 300 * time) * time)).numpy()
    features = processor(chirp, sampling_rate=16000, return_tensors="pt")["input_features"]
    tokens = processor.tokenizer(SENTENCE, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        inputs = {"encode": (features,), "decode": (tokens, model.encode(features))}
    return Setting(model, inputs, Fault("decoder.layers.2.encoder_attn.v_proj"))


def _dinov2() -> Setting:
    from transformers import AutoModel

    model = FirstOutput(AutoModel.from_pretrained("facebook/dinov2-small")).eval()
    return Setting(model, (photos(224)[:1].clone(),), Fault("model.encoder.layer.7.mlp.fc1"))


SETTINGS: dict[str, Callable[[], Setting]] = {
    "distilgpt2": distilgpt2,
    "smollm2": _smollm2,
    "whisper": _whisper,
    "dinov2": _dinov2,
    "resnet50": lambda: Setting(*MODELS["resnet50"](), Fault("layer3.2.conv2")),
}


def diagnosed(setting: Setting, *, with_fault: bool) -> ettap.Report:
    with planted(*[setting.fault] * with_fault):
        return ettap.diagnose(
            setting.model, setting.inputs, check_fidelity=not with_fault, **setting.options
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SETTINGS))
    names = parser.parse_args().models
    warm_up()
    for name in names:
        setting = SETTINGS[name]()
        for with_fault in (False, True):
            reading = measured(partial(diagnosed, setting, with_fault=with_fault))
            report = reading.result
            print(
                f"{name}, {f'fault in {setting.fault.module}' if with_fault else 'as it is'}: "
                f"{len(report.rows)} rows, {report.builds} builds, {report.fidelity}, "
                f"{reading.seconds:.0f} s, {reading.peak:.0f} MiB\n{report}\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
