"""Reads the log and the exports of trtexec."""
