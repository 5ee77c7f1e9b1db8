"""The Backend protocol, the registry, and a module or folder for each runtime."""
