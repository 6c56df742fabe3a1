"""A Hugging Face model bound to named sites: loading, families, the attention tap, prompts and labels."""
