"""Why a model said a token: scores from the linearised pass, a proof on the real model, a graph, and names."""
