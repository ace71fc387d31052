"""Watching an export, and keeping all that a question about it needs. Only this may patch."""
