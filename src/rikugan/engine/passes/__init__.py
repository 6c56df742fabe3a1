"""What a pass needs around it: keeping its sites, copying them to the host, and sharing it among several prompts."""
