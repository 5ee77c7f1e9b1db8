"""Gives the other side its own versions of the packages whose pins a change has moved."""
