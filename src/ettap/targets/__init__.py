"""Run a program on the real runtime, and bring the tapped values home."""
