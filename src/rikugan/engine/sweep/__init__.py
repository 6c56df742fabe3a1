"""Many edited variants of a batch of prompts, each started from the middle of its prompt's real run."""
