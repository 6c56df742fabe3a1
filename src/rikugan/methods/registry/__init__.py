"""The registry of methods. Each is declared once, beside its code, and every way of running it follows from that."""
