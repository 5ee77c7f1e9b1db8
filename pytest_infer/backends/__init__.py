"""The Backend protocol, the registry, and one file a runtime."""
