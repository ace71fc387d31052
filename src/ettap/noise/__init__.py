"""What rounding can do to a stretch."""
