"""How often the gate fails a retrained model that is as good, worse, or worse in one class.

    python benchmarks/retraining.py FOLDER [--networks 20]

FOLDER holds MNIST's two `t10k-*-ubyte.gz` files. Networks are really trained on 6,000 of those images, and
each pair is judged on four sets of 1,000 others. Their outputs go through the gate's own scoring and rules.
"""

import argparse
import gzip
import itertools
import math
import warnings
from pathlib import Path

import numpy as np
from replay import judged, scored
from sklearn.neural_network import MLPClassifier
from tabulate import tabulate

from pytest_infer.comparison.folder import update

TRAINING, SET, WEAK_CLASS = 6000, 1000, 8


def mnist(folder):
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=start
        )
        for name, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    order = np.random.RandomState(0).permutation(len(labels))
    return images.reshape(-1, 784)[order] / np.float32(255), labels[order].astype(int)


def trained(images, labels, seed, share=1.0, share_of_class=1.0, width=128, epochs=20):
    """The outputs on the held-out images of a network that saw these shares of the training data."""
    draws = np.random.RandomState(seed).random_sample(TRAINING)
    seen = np.flatnonzero(draws < np.where(labels[:TRAINING] == WEAK_CLASS, share_of_class, 1) * share)
    network = MLPClassifier((width,), batch_size=64, max_iter=round(epochs / share), random_state=seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return network.fit(images[seen], labels[seen]).predict_proba(images[TRAINING:])


class Network:
    """One network's results on each set."""

    def __init__(self, outputs, labels):
        self.labels = labels.reshape(-1, SET)
        self.right = (outputs.argmax(1) == labels).reshape(-1, SET)
        sets = zip(outputs.reshape(-1, SET, 10), self.labels, strict=True)
        self.results = [scored([], list(zip(*each, strict=True))) for each in sets]

    def elsewhere(self, at, only_class=False):
        """Its top-1 on the other sets. Choosing pairs by that does not bias the set that judges them."""
        right, labels = (np.delete(each, at, axis=0) for each in (self.right, self.labels))
        return right[labels == WEAK_CLASS].mean() if only_class else right.mean()


def verdicts(old, new, at):
    """Whether each rule is red: the gate, the gate naming the class, the fixed tolerance and the z-test."""
    checks = judged(new.results[at], old.results[at])
    drops = [
        old.results[at].result.metrics[name] - new.results[at].result.metrics[name]
        for name in ("top1", "top5")
    ]
    before = old.right[at].mean()
    return (
        any(check.fails for check in checks),
        any(f"class {WEAK_CLASS}:" in check.message for check in checks if check.fails),
        max(drops) > 0.001 + 1e-9,
        drops[0] > 1.645 * math.sqrt(2 * before * (1 - before) / SET),
        drops[0],
        (old.right[at] != new.right[at]).mean(),
    )


def row(title, pairs):
    *reds, drop, differing = np.mean([verdicts(*each) for each in pairs], axis=0)
    return [title, len(pairs), f"{100 * drop:.1f}", f"{differing:.1%}", *(f"{share:.1%}" for share in reds)]


def in_a_row(networks, orders=25):
    """The share of reds where each passing retraining is saved, so that the bar is the best so far."""
    reds = []
    for seed, at in itertools.product(range(orders), range(len(networks[0].results))):
        first, *rest = (
            networks[each].results[at] for each in np.random.RandomState(seed).permutation(len(networks))
        )
        entry = first._replace(result=update.accepted(first.result))
        for candidate in rest:
            result = judged(candidate, entry, as_result=True)
            reds.append(any(check.fails for check in result.checks))
            if not reds[-1]:
                entry = entry._replace(result=update.advanced(entry.result, result, entry.result))
    return np.mean(reds), len(reds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", type=int, default=20)
    arguments = parser.parse_args()
    images, labels = mnist(arguments.folder)
    count, sets = arguments.networks, range((len(labels) - TRAINING) // SET)

    def networks(first_seed, **shares):
        seeds = range(first_seed, first_seed + count)
        return [Network(trained(images, labels, seed, **shares), labels[TRAINING:]) for seed in seeds]

    good, smaller, weak = networks(0), networks(100, share=0.29), networks(200, share_of_class=0.12)

    def among(seeds):
        return [(*two, at) for two in itertools.permutations(seeds, 2) for at in sets]

    def worse_by(others, gap, within, **how):
        pairs = itertools.product(good, others, sets)
        return [
            (a, b, at)
            for a, b, at in pairs
            if abs(a.elsewhere(at, **how) - b.elsewhere(at, **how) - gap) < within
        ]

    rows = [
        row("another seed", among(good)),
        row("the same, small and stopped early", among(networks(0, width=48, epochs=12))),
        row("3 points worse", worse_by(smaller, 0.03, 0.005)),
        row(f"class {WEAK_CLASS} 20 points worse", worse_by(weak, 0.2, 0.03, only_class=True)),
    ]
    headers = ["the new network", "pairs", "points lost", "differ", "red", "class named", "0.001", "z-test"]
    print(f"top-1 is {np.mean([each.right for each in good]):.3f}")
    print(tabulate(rows, headers, tablefmt="github"))
    share, runs = in_a_row(good)
    print(f"{count} seeds in a row against a saved baseline: red in {share:.1%} of {runs} runs")


if __name__ == "__main__":
    main()
