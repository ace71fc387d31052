"""Lowering a recorded model again, with taps or other changes; and keeping those builds."""
