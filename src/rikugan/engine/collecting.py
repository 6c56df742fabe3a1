"""Moved to `capture`."""

from rikugan.engine.capture import collect as collect
