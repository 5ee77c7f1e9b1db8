"""Reads the output of vendors' tools, one file a tool."""
