"""What the page draws, computed from recordings."""
