"""The real models that the benchmarks and `make test-models` use, with real inputs."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Model = tuple[nn.Module, tuple[Any, ...]]

SENTENCE = "A model that is right in PyTorch can still be wrong after it is lowered to a phone."


def photos(size: int) -> torch.Tensor:
    """The two photographs that ship with scikit-learn, normalised as for ImageNet."""
    from sklearn.datasets import load_sample_images

    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    images = nn.functional.interpolate(images.permute(0, 3, 1, 2) / 255, size, mode="area")
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return ((images - mean[:, None, None]) / std[:, None, None]).contiguous()


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*inputs)[0]


def _timm(name: str, size: int = 224, *, pretrained: bool = True, **settings: Any) -> Model:
    import timm

    torch.manual_seed(0)
    model, images = timm.create_model(name, pretrained=pretrained, **settings), photos(size)
    if not pretrained:
        _bring_to_life(model, images)
    return model.eval(), (images[:1].clone(),)


@torch.no_grad()
def _bring_to_life(model: nn.Module, images: torch.Tensor) -> None:
    """Fresh weights let the signal die out: give the layers biases, and true statistics."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias += 1.0  # With half of its units off, a random deep net is chaotic.
    model.train()(torch.cat([images, images.flip(-1), images.flip(-2)]))


def _text(name: str, **settings: Any) -> Model:
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    model = FirstOutput(AutoModel.from_pretrained(name, **settings))
    return model.eval(), (tokens["input_ids"], tokens["attention_mask"])


def _dinov2() -> Model:
    from transformers import AutoModel

    model = FirstOutput(AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=4))
    return model.eval(), (photos(112)[:1].clone(),)


def _one_block_of_text(model: nn.Module, name: str) -> Model:
    """The embedding keeps only the sentence's own rows, or copying it would take most time."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")["input_ids"]
    # The special tokens come first, and keep their ids.
    kept = torch.cat([torch.arange(4), tokens[0]]).unique()
    rows = model.get_input_embeddings().weight[kept].detach()
    model.set_input_embeddings(nn.Embedding.from_pretrained(rows))
    return FirstOutput(model).eval(), (torch.searchsorted(kept, tokens),)


def _t5() -> Model:
    from transformers import T5EncoderModel

    name = "google-t5/t5-small"
    return _one_block_of_text(T5EncoderModel.from_pretrained(name, num_layers=1).encoder, name)


def _mpnet() -> Model:
    from transformers import AutoModel

    name = "sentence-transformers/all-mpnet-base-v2"
    model = AutoModel.from_pretrained(name, num_hidden_layers=1, add_pooling_layer=False)
    return _one_block_of_text(model, name)


def _wav2vec2() -> Model:
    """No recording of speech ships with our packages, so it hears a synthetic vowel."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=1)
    nn.utils.parametrize.remove_parametrizations(model.encoder.pos_conv_embed.conv, "weight")
    time, pitches = torch.arange(4000) / 16_000, torch.arange(1, 30)[:, None] * 120.0
    loudness = sum(1 / (1 + ((pitches - formant) / 90) ** 2) for formant in (730, 1090, 2440))
    sound = (loudness * torch.sin(2 * torch.pi * pitches * (time + time**2))).sum(0)
    noise = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    sound = sound * torch.hann_window(4000) + 0.02 * noise
    return FirstOutput(model).eval(), (((sound - sound.mean()) / sound.std())[None],)


def _convnext() -> Model:
    """The stem and the first block, and a pooling layer."""
    model, inputs = _timm("convnext_atto.d2_in1k", 64)
    layers = {
        "stem": model.stem,
        "block": model.stages[0].blocks[0],
        "pool": model.head.global_pool,
    }
    return nn.Sequential(OrderedDict(layers)).eval(), inputs


MODELS: dict[str, Callable[[], Model]] = {
    "resnet18": lambda: _timm("resnet18.a1_in1k"),
    "minilm": lambda: _text("sentence-transformers/all-MiniLM-L6-v2"),
    "mobilenetv2": lambda: _timm("mobilenetv2_100", pretrained=False),
    "vit": lambda: _timm("vit_tiny_patch16_224", 96, pretrained=False, img_size=96, depth=4),
    "resnet50": lambda: _timm("resnet50.a1_in1k"),
    "distilbert": lambda: _text("distilbert/distilbert-base-uncased"),
    "dinov2": _dinov2,
}
"""MobileNetV2 and the ViT have seeded random weights; the others are pretrained."""

HELD_OUT: dict[str, Callable[[], Model]] = {
    "t5": _t5,
    "mpnet": _mpnet,
    "wav2vec2": _wav2vec2,
    "convnext": _convnext,
}
"""Pretrained, and cut short. Only for `benchmarks.detection`: write no rule with them in view."""
