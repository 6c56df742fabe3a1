"""Depth pruning: score the layers, choose some to drop, repair the cuts, and write a checkpoint. `p.prune` does
each."""
