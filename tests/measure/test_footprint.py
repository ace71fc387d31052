"""The test of whether one value's error is seen again in a later value."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ettap.measure.footprint import Footprint

seeds, sizes = st.integers(0, 2**31), st.floats(1e-4, 10)


def drawn(seed, size):
    """A value, an error of that size, and noise of a tenth of it."""
    clean, error, noise = torch.randn(3, 256, generator=torch.Generator().manual_seed(seed))
    return clean.double(), size * error.double(), size / 10 * noise.double()


@settings(max_examples=100)
@given(seeds, sizes)
def test_an_error_is_seen_through_noise_only_where_it_is(seed, size):
    clean, error, noise = drawn(seed, size)
    known = {"with_error": clean + error, "without": clean}

    assert Footprint.of(actual=clean + error + noise, **known) == Footprint(is_present=True)
    assert Footprint.of(actual=clean + noise, **known) == Footprint(is_absent=True)


@settings(max_examples=100)
@given(seeds, sizes)
def test_another_error_bears_nothing_out(seed, size):
    clean, error, noise = drawn(seed, size)

    found = Footprint.of(actual=clean + 1000 * noise, with_error=clean + error, without=clean)

    assert found == Footprint()


def test_a_reader_that_the_error_does_not_move_cannot_tell():
    clean = torch.randn(8)

    assert Footprint.of(actual=clean, with_error=clean.clone(), without=clean) == Footprint()
