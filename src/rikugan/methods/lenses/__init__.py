"""Lenses read a block's `resid_post` as words. `p.lens` makes them."""
