"""What every method returns: tensors with named axes, and their tables."""
