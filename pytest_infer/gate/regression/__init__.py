"""Compares a case with its entry in the baseline, and measures again where need be."""
