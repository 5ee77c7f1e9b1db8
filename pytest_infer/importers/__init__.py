"""Reads the output of vendors' tools, with a module or folder for each tool."""
