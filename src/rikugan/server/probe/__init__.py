"""The Probe workspace: methods and their results."""
