"""The wrappers' one use of `ettap.backends`, so that they can be imported without it."""

from typing import TYPE_CHECKING

from ettap.errors import EttapError
from ettap.passes.graph.fusion import FusionRules

if TYPE_CHECKING:
    from ettap.backends import Backend


def registered(backend_id: str) -> "Backend":
    """No rules are guessed if the registry is absent: the wrong ones would split fused groups."""
    try:
        from ettap.backends import backend_for
    except ModuleNotFoundError as error:
        if error.name != "ettap.backends":
            raise
        raise EttapError(
            f"Without ettap.backends, nothing says what {backend_id} fuses. Subclass the wrapper, "
            "and return the backend's FusionRules from `rules_for`."
        ) from error
    return backend_for(backend_id)


def registered_rules(backend_id: str) -> FusionRules:
    return registered(backend_id).fusion
