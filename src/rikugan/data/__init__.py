"""What users bring to measure on: corpora, pairs and text files, read in a stream."""
