"""Watching an export that somebody else's code makes."""
