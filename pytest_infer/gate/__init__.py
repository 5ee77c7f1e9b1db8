"""Measures, judges, and measures again when a verdict is in doubt."""
