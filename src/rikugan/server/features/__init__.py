"""Indexes of neurons and features, which Explore and Chat share."""
