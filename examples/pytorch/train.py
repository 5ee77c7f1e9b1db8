"""Trains the network in a few seconds, and writes stripes/weights.pt."""

import numpy as np
import torch
from stripes.data import images, preprocess
from stripes.model import WEIGHTS, StripeNet

torch.manual_seed(0)
network = StripeNet()
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
for step in range(120):
    batch, labels = zip(*images(32, seed=100 + step), strict=True)
    logits = network(torch.from_numpy(np.stack([preprocess(image) for image in batch])))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    optimizer.step()
torch.save(network.state_dict(), WEIGHTS)
