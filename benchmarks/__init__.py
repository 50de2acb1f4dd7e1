"""Benchmarks beside the fastest peers. docs/benchmarks.md gives the method and the figures."""
