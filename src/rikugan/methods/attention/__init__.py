"""Methods that read attention. `p.attention` makes them."""
