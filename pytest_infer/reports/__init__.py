"""Turns results into tables, pages and files, one module a format."""
