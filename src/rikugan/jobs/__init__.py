"""Work over a corpus: reading it in a stream, and folding its shards into one result that can be resumed."""
