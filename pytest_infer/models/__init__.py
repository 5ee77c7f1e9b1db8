"""How a suite names a model, and where its files are."""
