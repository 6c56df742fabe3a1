"""Exports and saved investigations."""
