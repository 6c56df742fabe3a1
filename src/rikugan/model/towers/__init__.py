"""The vision tower of a vision-language model: a stack of its own, whose positions are patches."""
