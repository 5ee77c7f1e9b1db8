"""Decides on measurements; never measures or prints."""
