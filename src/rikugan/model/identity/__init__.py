"""A model's identity is what it computes: its weights in their places, its config and its active adapters."""
