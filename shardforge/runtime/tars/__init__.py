"""Other people's WebDataset tars, which have no index and are read from front to back."""
