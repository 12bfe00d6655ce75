"""The datasets for graph matching, whose samples are objects with named or numbered keypoints."""
