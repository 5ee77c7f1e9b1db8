"""Variables such as CUDA_VISIBLE_DEVICES, which hide devices and renumber the rest."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import takewhile


def physical_names(devices: Sequence[str], variables: Sequence[str]) -> dict[str, str]:
    """For each device that is visible, the name by which every run on this host knows it.

    `variables` are listed from the runtime down to the driver. "A|B" is A if that is set, else B.
    """
    names = {device: device for device in devices}
    for aliases in variables:
        text = next((os.environ[name] for name in aliases.split("|") if name in os.environ), None)
        if text is not None:
            # As the drivers do, stop at the first entry that is no device, such as -1.
            entries = (entry.strip() for entry in text.split(","))
            listed = {str(i): entry for i, entry in enumerate(takewhile(lambda e: e[:1].isalnum(), entries))}
            names = {device: listed[name] for device, name in names.items() if name in listed}
    return names
