"""Fails a build when an ML model gets less accurate or slower on a device."""
