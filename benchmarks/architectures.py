"""Architectures that others designed, cut small, with seeded random weights.

Nothing is downloaded. A model of transformers keeps one block and is made narrow; of a large
vision model a few layers in a row are kept, with the input that the earlier layers give them.
"""

import importlib
import zlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.models import Model, photos

_WIDTH, _VOCABULARY, _TOKENS, _PADDED = 64, 96, 12, 5
_SMALL = {
    "hidden_size": _WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 2 * _WIDTH,
}
_TEXT = {
    **_SMALL,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 32,
    "pad_token_id": 1,
    "use_cache": False,
}


@torch.no_grad()
def build(name: str) -> Model:
    """The same weights and inputs every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(zlib.crc32(name.encode()))
        model, inputs = ARCHITECTURES[name]()
    return model.eval(), tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs)


def _redrawn(model: nn.Module) -> nn.Module:
    """A fresh model's biases and layer scales are zero, and its weights let the signal die out."""
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if isinstance(layer, nn.Embedding):
                parameter.normal_(std=0.5)
            elif name == "weight" and parameter.dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif any(word in name for word in ("weight", "gamma", "scale", "gain", "lambda")):
                parameter.normal_(parameter.mean().clamp(min=0.7).item(), std=0.1)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _on_photos(model: nn.Module, size: int, paths: str) -> Model:
    """The layers at `paths` in a row, or the whole model. Batch norms get true statistics."""
    images = photos(size)
    for layer in _redrawn(model).eval().modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.train().momentum = 1.0
    layers = {path.replace(".", "_"): model.get_submodule(path) for path in paths.split()}
    first, seen = next(iter(layers.values()), model), []
    with first.register_forward_pre_hook(lambda _, given: seen.append(given[0][:1].clone())):
        model(torch.cat([images, images.flip(-1), images.flip(-2)]))
    return nn.Sequential(OrderedDict(layers)) if layers else model, (seen[0],)


def _timm(name: str, size: int, paths: str = "", **settings: Any) -> Model:
    import timm

    return _on_photos(timm.create_model(name, num_classes=32, **settings), size, paths)


def _mixer() -> Model:
    from timm.models import MlpMixer

    return _on_photos(MlpMixer(num_classes=32, num_blocks=2, **_PATCHES), 32, "")


def _torchvision(name: str, size: int, paths: str, **settings: Any) -> Model:
    from torchvision.models import get_model

    return _on_photos(get_model(name, num_classes=32, **settings), size, paths)


class _ByName(nn.Module):
    """Passes its inputs as keywords, and returns the first output."""

    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _transformers(path: str, inputs: dict[str, torch.Tensor], **settings: Any) -> Model:
    """`path` is the folder of the model's source, and its class: "bert.BertModel"."""
    folder, name = path.split(".")
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    kind = getattr(source, name)
    model = _redrawn(kind(kind.config_class(**settings)))
    return _ByName(model, tuple(inputs)), tuple(inputs.values())


def _padded_tokens() -> dict[str, torch.Tensor]:
    """A batch of two texts, of which the second is shorter."""
    tokens = torch.randint(3, _VOCABULARY, (2, _TOKENS))
    tokens[1, -_PADDED:] = _TEXT["pad_token_id"]
    return {"input_ids": tokens, "attention_mask": (tokens != _TEXT["pad_token_id"]).long()}


def _text(path: str, **settings: Any) -> Model:
    return _transformers(path, _padded_tokens(), **_TEXT | settings)


def _bart() -> Model:
    inputs = _padded_tokens() | {"decoder_input_ids": torch.randint(3, _VOCABULARY, (2, 4))}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": _WIDTH}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    return _transformers("bart.BartModel", inputs, **_TEXT, **both)


def _whisper() -> Model:
    return _transformers(
        "whisper.WhisperEncoder",
        {"input_features": torch.randn(1, 16, 32)},
        d_model=_WIDTH,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=2 * _WIDTH,
        num_mel_bins=16,
        max_source_positions=16,
    )


def _wav2vec2() -> Model:
    return _transformers(
        "wav2vec2.Wav2Vec2Model",
        {"input_values": torch.randn(1, 200)},
        **_SMALL,
        conv_dim=(32, 32),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
    )


def _vision(path: str) -> Model:
    inputs = {"pixel_values": photos(32)[:1]}
    return _transformers(path, inputs, **_SMALL, image_size=32, patch_size=8)


_EAGER = {"attn_implementation": "eager"}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": _WIDTH}

ON_TOKENS: dict[str, Callable[[], Model]] = {
    "bert": partial(_text, "bert.BertModel", **_EAGER),
    "roberta": partial(_text, "roberta.RobertaModel"),
    "distilbert": partial(_text, "distilbert.DistilBertModel", hidden_dim=2 * _WIDTH),
    "albert": partial(_text, "albert.AlbertModel", embedding_size=32),
    "electra": partial(_text, "electra.ElectraModel", embedding_size=32, **_EAGER),
    "deberta_v2": partial(_text, "deberta_v2.DebertaV2Model"),
    "mpnet": partial(_text, "mpnet.MPNetModel"),
    "t5": partial(_text, "t5.T5EncoderModel", d_kv=32, d_ff=2 * _WIDTH),
    "clip_text": partial(_text, "clip.CLIPTextModel", bos_token_id=0, eos_token_id=2),
    "gpt2": partial(_text, "gpt2.GPT2LMHeadModel", bos_token_id=0, eos_token_id=2),
    "opt": partial(_text, "opt.OPTModel", ffn_dim=2 * _WIDTH, **_EAGER),
    "llama": partial(_text, "llama.LlamaForCausalLM", **_GROUPED),
    "qwen3": partial(_text, "qwen3.Qwen3Model", **_GROUPED),
    "gpt_neox": partial(_text, "gpt_neox.GPTNeoXModel"),
    "bloom": partial(_text, "bloom.BloomModel"),
    "bart": _bart,
}
ARCHITECTURES: dict[str, Callable[[], Model]] = {
    **ON_TOKENS,
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "siglip": partial(_vision, "siglip.SiglipVisionModel"),
    "dinov2": partial(_vision, "dinov2.Dinov2Model"),
    "vit": partial(_timm, "vit_tiny_patch16_224", 32, depth=1, num_heads=2, **_PATCHES),
    "mixer": _mixer,
    "gmlp": partial(_timm, "gmlp_ti16_224", 64, "stem blocks.0 blocks.1", img_size=64),
    "swin": partial(
        _timm,
        "swin_tiny_patch4_window7_224",
        32,
        "patch_embed layers.0.blocks.1",
        img_size=32,
        window_size=4,
        embed_dim=32,
        depths=(2,),
        num_heads=(2,),
    ),
    "levit": partial(_timm, "levit_128s", 64, "stages.0.blocks.0", img_size=64),
    "edgenext": partial(_timm, "edgenext_xx_small", 64, "stages.2.blocks.5"),
    "efficientvit": partial(_timm, "efficientvit_b0", 64, "stages.2.blocks.1"),
    "poolformer": partial(_timm, "poolformer_s12", 32, "stem stages.0"),
    "convnext": partial(_timm, "convnext_atto", 32, depths=(1, 1, 1, 1), dims=(32, 32, 64, 64)),
    "convnextv2": partial(_timm, "convnextv2_atto", 32, "stem stages.0"),
    "mobilenetv3": partial(_timm, "mobilenetv3_small_050", 64, "blocks.2.0 blocks.2.1"),
    "efficientnet_lite": partial(
        _timm, "tf_efficientnet_lite0", 32, "conv_stem bn1 blocks.0 blocks.1"
    ),
    "ghostnet": partial(_timm, "ghostnet_050", 32, "conv_stem bn1 act1 blocks.0 blocks.1"),
    "regnety": partial(_timm, "regnety_002", 32, "stem s1 s2"),
    "repvgg": partial(_timm, "repvgg_a0", 32, "stem stages.0"),
    "nfnet": partial(_timm, "nf_regnet_b0", 32, "stem stages.0"),
    "resnest": partial(_timm, "resnest14d", 32, "maxpool layer1 global_pool"),
    "sknet": partial(_timm, "skresnet18", 32, "conv1 bn1 act1 maxpool layer1.0"),
    "resnet": partial(_torchvision, "resnet18", 32, "conv1 bn1 relu maxpool layer1 layer2.0"),
    "mobilenetv2": partial(
        _torchvision, "mobilenet_v2", 32, "features.0 features.1 features.2 features.3"
    ),
    "efficientnet": partial(
        _torchvision, "efficientnet_b0", 32, "features.0 features.1 features.2.0"
    ),
    "shufflenet": partial(
        _torchvision, "shufflenet_v2_x0_5", 32, "conv1 maxpool stage2.0 stage2.1"
    ),
    "squeezenet": partial(
        _torchvision, "squeezenet1_1", 48, " ".join(f"features.{i}" for i in range(7))
    ),
    "densenet": partial(
        _torchvision, "densenet121", 32, "features.denseblock1 features.transition1"
    ),
    "googlenet": partial(
        _torchvision, "googlenet", 48, "maxpool2 inception3a", init_weights=False, aux_logits=False
    ),
}
