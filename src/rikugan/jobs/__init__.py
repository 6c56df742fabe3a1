"""Long work over a corpus: executors that map over its shards, and checkpoints from which it resumes."""
