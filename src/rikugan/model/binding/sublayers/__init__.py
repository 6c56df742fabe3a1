"""What it takes to observe attention, MLPs and mixers that are not laid out as the usual ones are."""
