"""The parts of `scripts/fuzz.py`. `tests/test_fuzz.py` runs the same targets briefly."""
