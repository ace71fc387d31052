"""Searches by trials: ablation, and the layer behind a crash. Their results are evidence."""
