"""Reads the logs of MACE's tools."""
