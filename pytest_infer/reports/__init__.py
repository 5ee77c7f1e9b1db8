"""Turns a run into tables, pages and files. What several formats share is at this level."""
