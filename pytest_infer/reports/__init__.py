"""Turns results into text, one file a format."""
