"""Tools for developers. Run one from the repository's root: `python -m scripts.benchmarks.train --help`."""
