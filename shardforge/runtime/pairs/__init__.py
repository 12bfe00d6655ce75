"""Graph matching: items that are pairs, or larger groups, of objects of one class."""
