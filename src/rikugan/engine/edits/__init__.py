"""Fitting an edit to a prompt, and carrying it out."""
