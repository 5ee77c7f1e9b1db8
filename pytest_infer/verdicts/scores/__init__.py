"""Judges scores: as a whole, by class and by slice, on paired samples."""
