"""Builds that are kept, and all that must be the same for one to be used again."""
