"""The result of a diagnosis, and the ways to show it. Nothing here imports torch."""
