"""Editing, reading and differentiating the sites of a vision tower."""
