"""The plugin's pytest hooks."""
