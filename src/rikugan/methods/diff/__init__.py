"""What a fine-tune changed, and undoing one habit of it."""
