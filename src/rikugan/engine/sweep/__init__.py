"""Many edited variants of one prompt, each started from the middle of its real run."""
