"""The Explore workspace: runs and their recordings."""
