"""Lean recordings keep the stream and the cache. The other sites of a block are computed again when they are read."""
