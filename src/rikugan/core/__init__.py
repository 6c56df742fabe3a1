"""Errors, edits, metrics and results: what every other layer speaks."""
