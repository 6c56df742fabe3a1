"""Speed and memory against their targets. `make bench` runs them all, and docs/benchmarks.md has the figures."""
