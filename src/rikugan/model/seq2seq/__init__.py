"""Encoder-decoders, shown to the rest of Rikugan as one sequence and one stack."""
