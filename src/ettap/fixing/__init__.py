"""Giving a quantized model its accuracy back, by a search in PyTorch."""
