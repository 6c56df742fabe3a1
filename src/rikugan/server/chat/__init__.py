"""The Chat workspace: lenses, and the words read through them."""
