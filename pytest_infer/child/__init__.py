"""The engine's own process. It needs numpy and its runtime, and nothing else."""
