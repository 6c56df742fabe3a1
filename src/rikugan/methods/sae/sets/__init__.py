"""Transcoders for every layer of a model, per-layer or cross-layer, whose matrices stay in their files."""
