"""Streams that are several, scaled or normalised, and how a sublayer reads and writes them."""
