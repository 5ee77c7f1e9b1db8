"""pytest's side of an engine: launching its process, pooling it, and calling it."""
