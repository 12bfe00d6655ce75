"""Other loaders, set up for each work as their own documentation advises. Each file imports its peer only when used."""

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MEAN_LEVELS, STD_LEVELS = ([255 * value for value in each] for each in (MEAN, STD))
