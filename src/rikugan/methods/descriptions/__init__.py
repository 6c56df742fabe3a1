"""What each family of methods says of its results. A file of format version 1 is described by the same functions."""
