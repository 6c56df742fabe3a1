"""A why's graph: a few parts, from the input tokens to the answer, joined by what each adds to each directly."""
