"""Finds devices, and leases them to tests."""
