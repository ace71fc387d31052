"""The calls that ettap adds to a method's own, as plain data. This module imports no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AddedCall:
    """One call that ettap adds, and what it is for."""

    inputs: list[Any]
    purpose: str
    """Such as "at the largest size, with 'x' of shape [16, 4]"."""


@dataclass(frozen=True)
class AddedCalls:
    """The calls that ettap adds to a method's own, and what even they cannot show."""

    given: int
    """How many calls the user gave. The added ones are numbered on from there."""
    before: tuple[list[Any], ...] = ()
    """The given calls, if they leave state behind and so have to be made first."""
    calls: tuple[AddedCall, ...] = ()
    lacks: tuple[str, ...] = ()
    """What neither the given calls nor these can show."""
    are_invented: bool = False
    """Whether they have random values, which real data may never come near."""
    are_needed: bool = True
    """If not, the given calls are enough for "healthy", and these only look for more."""

    @property
    def run(self) -> list[list[Any]]:
        """The calls to make, in order, on a program that was just loaded."""
        return [*self.before, *(call.inputs for call in self.calls)]

    @property
    def first(self) -> int:
        """The number that a report gives to the first call of `run`."""
        return self.given - len(self.before)
