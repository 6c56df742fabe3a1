"""Build and development scripts."""
