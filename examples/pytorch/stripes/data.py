"""Makes the images, and prepares one for the network."""

import numpy as np

SIZE = 32
DIRECTIONS = 4


def images(count, seed):
    """Pairs of a uint8 image and its label. Label n has stripes that are turned by n times 45 degrees."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:SIZE, :SIZE]
    pairs = []
    for index in range(count):
        label = index % DIRECTIONS
        angle = label * np.pi / DIRECTIONS + random.normal(0, 0.15)
        wave = np.sin(
            (x * np.cos(angle) + y * np.sin(angle)) * random.uniform(0.8, 1.6) + random.uniform(0, 6)
        )
        pairs.append(
            (np.clip(128 + 50 * wave + random.normal(0, 30, wave.shape), 0, 255).astype("uint8"), label)
        )
    return pairs


def preprocess(image):
    """Turns one uint8 image [32, 32] into the network's input: float32 [1, 32, 32], from -2 to 2."""
    return (image[np.newaxis].astype(np.float32) - 128) / 64
