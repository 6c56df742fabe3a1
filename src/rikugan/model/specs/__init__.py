"""Where each family keeps its parts."""
