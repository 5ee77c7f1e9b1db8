"""The hooks of a run that is compared with a baseline or with a git revision."""
