"""What the page draws, as files: replays, sites, and activations for other tools."""
