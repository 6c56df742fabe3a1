"""Writing a changed model for others to load, and proving it by reading it back. Pruning and repair share it."""
