"""Recordings: columns, frames, the file format and the ring that holds them."""
