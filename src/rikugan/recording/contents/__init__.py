"""What a `Recording` gives: its tokens, its activations, and what the weights make of those."""
