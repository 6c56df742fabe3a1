"""Where a change lies: patching weights from the base into the tuned model."""
