"""Tiny models in each backend's own format, for the conformance kit and for `doctor`."""
