"""toolrt's benchmarks. Run `python -m benchmarks --help`; docs/benchmarks.md gives the method."""
