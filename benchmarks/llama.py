"""ExecuTorch's own Llama model, with its custom attention and cache operators."""

from typing import Any

import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from executorch.exir import EdgeCompileConfig
from torch import nn

CONTEXT = 32
OPTIONS: dict[str, Any] = {
    "dynamic_shapes": ({1: torch.export.Dim("tokens", max=CONTEXT - 1)}, {"input_pos": None}),
    "compile_config": EdgeCompileConfig(_check_ir_validity=False),
}
"""What ExecuTorch's LLM exporter lowers it with."""

_TINY = {"dim": 64, "hidden_dim": 96, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 50}


def llama(layers: int, *, custom_ops: bool = True, **sizes: Any) -> nn.Module:
    """With random weights, and tiny unless `sizes` says otherwise."""
    arguments = ModelArgs(
        n_layers=layers,
        max_seq_len=CONTEXT,
        max_context_len=CONTEXT,
        use_kv_cache=True,
        enable_dynamic_shape=True,
        **(_TINY | {"use_hf_rope": True} | sizes),
    )
    model: nn.Module = construct_transformer(arguments)
    if custom_ops:
        model = custom_kv_cache.replace_kv_cache_with_custom_kv_cache(model)
        model = sdpa.replace_sdpa_with_custom_op(model)
    return model.eval().requires_grad_(False)


def pretrained(name: str, blocks: int | None = None) -> nn.Module:
    """With the weights of a Llama-architecture model from Hugging Face, or its first blocks."""
    from examples.llama_checkpoint import converted

    params, weights = converted(name, blocks)
    model = llama(params.pop("n_layers"), **params)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    assert not unexpected and all("cache" in key for key in missing), (missing, unexpected)
    return model


def steps(tokens: torch.Tensor, decoded: int = 3) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A prefill, then one call for each of the last tokens: the tokens and their positions."""
    prompt = tokens.shape[1] - decoded
    spans = [(0, prompt), *((prompt + i, prompt + i + 1) for i in range(decoded))]
    return [(tokens[:, start:stop].clone(), torch.arange(start, stop)) for start, stop in spans]


def calls(tokens: torch.Tensor, decoded: int = 3) -> list[tuple[Any, ...]]:
    return [(ids, {"input_pos": places[:1].clone()}) for ids, places in steps(tokens, decoded)]
