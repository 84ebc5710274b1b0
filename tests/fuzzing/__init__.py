"""Differential testing with random programs, and fuzzing of the parsers. See docs/fuzzing.md."""
