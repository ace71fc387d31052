"""Writes a Llama-style model from Hugging Face as the weights.pth and params.json of export_llm.

Usage: python examples/llama_checkpoint.py HuggingFaceTB/SmolLM2-135M-Instruct

ExecuTorch's own converter needs torchtune, which does not import beside today's torchao.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_RENAMED = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "lm_head": "output",
}


def converted(name: str, blocks: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and weights of the whole model, or of its first blocks."""
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, source.model.layers = source.config, source.model.layers[:blocks]
    params = {
        "n_layers": len(source.model.layers),
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_hf_rope": True,
    }
    weights = {}
    for key, value in source.state_dict().items():
        for old, new in _RENAMED.items():
            key = key.replace(old, new)
        weights[key] = value
    return params, weights


if __name__ == "__main__":
    params, weights = converted(sys.argv[1])
    Path("params.json").write_text(json.dumps(params))
    torch.save(weights, "weights.pth")
