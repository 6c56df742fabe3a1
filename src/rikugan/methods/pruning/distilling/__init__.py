"""Training a pruned model to predict what the whole one does."""
