"""Repair: small changes of the weights that undo a habit, correct a fact or bake in an edit, and their export."""
