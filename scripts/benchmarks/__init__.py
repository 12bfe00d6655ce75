"""The works that scripts/benchmark.py times, one kind to a file."""
