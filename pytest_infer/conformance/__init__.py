"""Tests that any backend must pass: `pytest --pyargs pytest_infer.conformance --infer-backend=NAME`."""
