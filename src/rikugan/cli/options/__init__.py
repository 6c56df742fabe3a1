"""What the commands share: their options, and how they read and write."""
