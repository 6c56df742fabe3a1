"""Circuits: the edges between heads and MLPs, scored by attribution and tested by running them alone."""
