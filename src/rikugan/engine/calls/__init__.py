"""The calls of a `Runner` that generate, and what all its calls do with their arguments."""
