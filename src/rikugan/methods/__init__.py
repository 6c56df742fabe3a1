"""Research methods, one algorithm to a module. They compose the engine's runs and edits, and know no family."""
