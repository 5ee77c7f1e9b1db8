"""Accuracy and agreement, with one module for each family of metrics."""
