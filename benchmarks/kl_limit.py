"""At what KL divergence a quantized language model stops giving answers that it gave in float.

Each model's weights are rounded in several ways, in PyTorch. The questions are model-labelled.

Usage: python -m benchmarks.kl_limit [NAME ...]
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

SHAPING = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
HELD_OUT = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M")
ROUNDINGS = [(8, 0), (6, 0), (5, 32), (5, 0), (4, 16), (4, 32), (4, 64), (4, 0)]
ROUNDINGS += [(3, 8), (3, 16), (3, 32), (3, 64), (2, 16)]
"""Bits, and the size of a group; 0 is a whole channel."""
_PAIRS = {
    "The capital of {} is": "France Paris, Japan Tokyo, Italy Rome, Spain Madrid, Germany Berlin, "
    "Russia Moscow, China Beijing, Egypt Cairo, Greece Athens, Ireland Dublin, Austria Vienna",
    "The language of {} is": "France French, Japan Japanese, Italy Italian, Spain Spanish, "
    "Germany German, Russia Russian, Greece Greek, Poland Polish, Sweden Swedish, Korea Korean",
    "The opposite of {} is": "hot cold, up down, big small, fast slow, good bad, day night, "
    "left right, old young, rich poor, wet dry, open closed",
    "The day after {} is": "Monday Tuesday, Tuesday Wednesday, Wednesday Thursday, "
    "Thursday Friday, Friday Saturday, Saturday Sunday, Sunday Monday",
    "The month after {} is": "January February, March April, April May, June July, "
    "August September, September October, October November, November December",
    "The plural of {} is": "cat cats, dog dogs, man men, child children, car cars, book books, "
    "foot feet, house houses, tree trees, woman women",
}


def questions() -> list[tuple[str, str]]:
    """Each follows a few solved ones of its kind."""
    found = []
    for pattern, listed in _PAIRS.items():
        pairs = [pair.split() for pair in listed.split(", ")]
        for index, (given, answer) in enumerate(pairs):
            solved = (pairs[index - back] for back in (2, 4, 6))
            examples = "".join(f"{pattern.format(a)} {b}. " for a, b in solved)
            found.append((examples + pattern.format(given), f" {answer}"))
    return found


def rounded(weight: Tensor, bits: int, group: int) -> Tensor:
    groups = weight.reshape(-1, group or weight.shape[1])
    scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 0.5)
    steps = (groups / scale).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (steps * scale).reshape(weight.shape)


@torch.no_grad()
def measure(name: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.pytorch_utils import Conv1D

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    prose = " ".join(" ".join(topics[key].split()) for key in ("objects", "execmodel"))
    text = torch.tensor(tokenizer.encode(prose)[:512]).view(4, 128)
    tokenizer.pad_token = tokenizer.eos_token
    asked = tokenizer([q for q, _ in questions()], padding=True, return_tensors="pt")
    answers = torch.tensor([tokenizer.encode(a)[0] for _, a in questions()])

    def observed() -> tuple[Tensor, Tensor]:
        hidden = model.base_model(**asked).last_hidden_state
        last = hidden[range(len(answers)), asked.attention_mask.sum(1) - 1]
        return model(text).logits.log_softmax(-1), model.lm_head(last).argmax(-1) == answers

    layers = [m for m in model.base_model.modules() if isinstance(m, nn.Linear | Conv1D)]
    weights, (expected, known) = [layer.weight.data for layer in layers], observed()
    print(f"{name}: {int(known.sum())} of {len(known)} answers are right in float")
    for bits, group in ROUNDINGS:
        for layer, weight in zip(layers, weights, strict=True):
            is_transposed = isinstance(layer, Conv1D)
            new = rounded(weight.T if is_transposed else weight, bits, group)
            layer.weight.data = new.T.contiguous() if is_transposed else new
        actual, right = observed()
        kl = float((expected.exp() * (expected - actual)).sum(-1).mean())
        top1 = float((expected.argmax(-1) == actual.argmax(-1)).float().mean())
        kept = float(right[known].float().mean())
        print(f"  {bits} bits, group {group:2}: KL {kl:.3f}, top-1 {top1:.0%}, keeps {kept:.0%}")


if __name__ == "__main__":
    for each in sys.argv[1:] or SHAPING + HELD_OUT:
        measure(each)
