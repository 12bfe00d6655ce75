"""COCO evaluation from the shards alone: the ground truth, and predictions in its frame."""
