"""From a recipe to shards."""
