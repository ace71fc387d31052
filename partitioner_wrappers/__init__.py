"""Partitioners that wrap a backend's own."""
