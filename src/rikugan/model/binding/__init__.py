"""A model tied to named sites: hooks, the attention tap, and the pass that measures them."""
