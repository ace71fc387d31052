"""Measure a run against PyTorch, and judge it. docs/method.md explains how."""
