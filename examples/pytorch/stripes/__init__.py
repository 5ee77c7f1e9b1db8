"""Tells the direction of the stripes in a noisy image."""
