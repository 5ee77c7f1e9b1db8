"""Backend `vela`, for Arm's Ethos-U NPUs."""
