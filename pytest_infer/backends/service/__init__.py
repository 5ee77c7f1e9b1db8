"""Backends `service` and `service-gpu`: a server that the plugin starts, calls and stops."""
