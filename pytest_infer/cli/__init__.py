"""The `pytest-infer` command and its subcommands. It does not import pytest."""
