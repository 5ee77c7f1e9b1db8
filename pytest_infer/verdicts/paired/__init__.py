"""Judges paired timings. The statistics read no clock and write no text; `checks` puts them in words."""
