"""Quaver's benchmarks. Run `scripts/bench --help`; docs/benchmarks.md has the method."""
