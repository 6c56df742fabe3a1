"""The proof of a why: a search for the fewest parts whose removal undoes the answer, and its controls."""
