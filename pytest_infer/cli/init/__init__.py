"""`pytest-infer init`: tries a model, and writes a first test for it."""
