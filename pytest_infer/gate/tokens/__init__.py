"""`infer.generate()`: timing a stream of tokens, and the checks on that."""
