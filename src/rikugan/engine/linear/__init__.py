"""The linearised pass: the real forward, with a backward through the linear model that agrees with it on this input."""
