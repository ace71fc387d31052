"""From evidence to a report. Nothing here imports torch, reads a file or runs a model."""
