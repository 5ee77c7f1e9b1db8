"""The methods of the `infer` fixture: one file for each operation, which measures and then compares."""
