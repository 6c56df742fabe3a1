"""What the sweeps share: a grid of experiments, its axes, and its summary."""
