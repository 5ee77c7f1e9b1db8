"""Backend `mace`, which runs models on Android phones."""
