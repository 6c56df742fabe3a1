"""Models with PEFT adapters or quantised weights: finding them, loading them, and what their layers multiply by."""
