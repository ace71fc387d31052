"""The operators that an error of ExecuTorch's says it has no kernel for."""

import re

_NO_KERNEL = re.compile(
    r"kernel '([^']+)' not found|Missing operator: \[\d+\] ([\w:.]+)"
    r"|<EdgeOpOverload: ([\w.]+)>.* was not decomposed or delegated",
    re.DOTALL,
)
_NO_OUT_VARIANT = re.compile(r"Missing out variants: \{([^}]*)\}")
_NOT_CORE_ATEN = re.compile(r"Operator (\S+) is not (?:in Core ATen|Aten Canonical)", re.IGNORECASE)


def without_kernel(said: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map("".join, _NO_KERNEL.findall(said)))))


def without_out_variant(said: str) -> list[str]:
    return sorted(re.findall(r"[\w:.]+", "".join(_NO_OUT_VARIANT.findall(said))))


def outside_core_aten(said: str) -> list[str]:
    return [name.removeprefix("torch._ops.") for name in _NOT_CORE_ATEN.findall(said)]


def missing_operators(said: str) -> set[str]:
    return {*without_kernel(said), *without_out_variant(said), *outside_core_aten(said)}
