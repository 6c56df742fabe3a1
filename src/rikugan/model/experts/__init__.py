"""The neurons inside a mixture of experts."""
