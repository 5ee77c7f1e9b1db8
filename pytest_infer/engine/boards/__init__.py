"""Runs engines on other machines, which need only Python, numpy and their runtime."""
