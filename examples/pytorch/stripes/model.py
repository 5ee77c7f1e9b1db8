"""The network, and its trained weights."""

from pathlib import Path

import torch
from torch import nn

from stripes.data import DIRECTIONS

WEIGHTS = Path(__file__).with_name("weights.pt")


class StripeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, stride=2, padding=1), nn.ReLU()
        )
        self.head = nn.Linear(16, DIRECTIONS)

    def forward(self, image):
        return self.head(self.features(image).mean((2, 3)))


def trained():
    network = StripeNet()
    network.load_state_dict(torch.load(WEIGHTS, weights_only=True))
    return network
