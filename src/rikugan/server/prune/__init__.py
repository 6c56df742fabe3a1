"""The Prune workspace: scores, searches and exports."""
