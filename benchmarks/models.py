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


def _small_minilm(**settings: Any) -> Model:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(
        name, num_hidden_layers=2, add_pooling_layer=False, **settings
    )
    return _one_block_of_text(model, name)


def _albert() -> Model:
    from transformers import AutoModel

    name = "albert/albert-base-v2"
    model = AutoModel.from_pretrained(name, num_hidden_layers=1, add_pooling_layer=False)
    return _one_block_of_text(model, name)


class _WithPositions(nn.Module):
    def __init__(self, layer: nn.Module, name: str) -> None:
        super().__init__()
        self.layer, self.name = layer, name

    def forward(self, features: torch.Tensor, positions: torch.Tensor) -> Any:
        return self.layer(features, None, **{self.name: positions})


@torch.no_grad()
def _detr() -> Model:
    """The first layer of the encoder, on what the backbone makes of a photograph."""
    from transformers import AutoModel

    model, seen = AutoModel.from_pretrained("facebook/detr-resnet-50").eval(), []
    layer = model.encoder.layers[0]
    with layer.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True):
        model(photos(160)[:1])
    (features, *_), named = seen[0]
    name = next(name for name in named if "position" in name)
    return _WithPositions(layer, name).eval(), (features.contiguous(), named[name].contiguous())


def _swin() -> Model:
    """The patch embedding, and the first block with shifted windows."""
    model, inputs = _timm("swin_tiny_patch4_window7_224.ms_in1k", 56, img_size=56)
    layers = {"patches": model.patch_embed, "block": model.layers[0].blocks[1]}
    return nn.Sequential(OrderedDict(layers)).eval(), inputs


def _efficientnet() -> Model:
    """The stem and the first block, and a pooling layer."""
    model, inputs = _timm("efficientnet_b0.ra_in1k", 64)
    layers = {
        "stem": model.conv_stem,
        "norm": model.bn1,
        "block": model.blocks[0][0],
        "pool": model.global_pool,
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

SMALL: dict[str, Callable[[], Model]] = {
    "resnet18": lambda: _timm("resnet18.a1_in1k", 64),
    "minilm": _small_minilm,
    "minilm_eager": lambda: _small_minilm(attn_implementation="eager"),
}
"""Pretrained, and small enough for an emulator."""

HELD_OUT: dict[str, Callable[[], Model]] = {
    "albert": _albert,
    "detr": _detr,
    "swin": _swin,
    "efficientnet": _efficientnet,
}
"""Pretrained, and cut short. Only for `benchmarks.detection`: write no rule with them in view."""
