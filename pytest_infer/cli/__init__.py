"""The `pytest-infer` command, one file a subcommand. It does not import pytest."""
