"""The features of dictionaries in place of neurons: in the scores, the proof and the graph."""
