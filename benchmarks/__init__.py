"""Benchmarks. `python -m benchmarks --help` lists the parts."""
