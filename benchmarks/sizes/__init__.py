"""Models with the shapes of real ones and random weights, so that nothing is downloaded."""
