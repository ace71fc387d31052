"""Running graphs in PyTorch, and comparing tensors."""
