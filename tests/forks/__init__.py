"""Starts processes by forking an interpreter that has done the imports, which are most of what they cost."""
