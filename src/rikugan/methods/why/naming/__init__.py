"""Names for parts, from the model alone: the words that each writes, and the text that it is active on."""
