"""Compares a case with its baseline, which is a saved folder, a git revision, or none."""
