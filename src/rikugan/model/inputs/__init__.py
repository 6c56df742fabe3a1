"""From text, chat messages and images to tokens, and back to labels."""
