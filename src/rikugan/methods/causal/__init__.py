"""Causal methods change one thing at a time and measure what follows. `p.causal` makes them."""
