"""Wide tensors that are made only when they are read, and then a tile of rows at a time."""
