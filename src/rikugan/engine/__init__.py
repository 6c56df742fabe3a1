"""The one place that runs a model: forward passes, edits, generation and gradients."""
