"""How often the gate fails an equally good model, and a worse one, on scores other than top-1.

    python benchmarks/score_false_reds.py [--models 200]

No model runs. Seeded answers, whose errors depend on the sample and on the model, go through the real rules.
"""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from replay import judged, scored
from tabulate import tabulate

WORDS = [f"w{number}" for number in range(50)]


def detections(data, own, worse):
    """300 images, with up to 5 boxes of 6 classes. Hard boxes are missed or misplaced by every model."""
    for _ in range(300):
        count = data.integers(1, 6)
        corners, kinds, hardness = (
            data.uniform(0, 400, (count, 2)),
            data.integers(6, size=count),
            data.random(count),
        )
        truth = np.hstack([corners, corners + data.uniform(30, 120, (count, 2))])
        luck = hardness + own.normal(0, 0.15, count) + 0.06 * worse
        found, false = luck < 0.85, own.poisson(1.5)
        spots = own.uniform(0, 400, (false, 2))
        boxes = (truth + own.normal(0, 1, truth.shape) * (1 + 6 * luck.clip(0))[:, None])[found]
        prediction = {
            "boxes": np.vstack([boxes, np.hstack([spots, spots + 60])]),
            "labels": np.append(kinds[found], own.integers(6, size=false)),
            "scores": np.append(1 - 0.6 * luck[found], own.uniform(0.1, 0.7, false)),
        }
        yield prediction, {"boxes": truth, "labels": kinds}


def transcripts(data, own, worse):
    """300 utterances of 3 to 30 words. One in 200 runs on for 20 words too many."""
    for _ in range(300):
        words, hardness = data.choice(WORDS, data.integers(3, 31)), data.beta(1, 8)
        wrong = own.random(len(words)) < hardness * own.gamma(4, 0.25) * (1 + 0.3 * worse)
        extra = ["um"] * 20 * (own.random() < 0.005)
        yield " ".join([*np.where(wrong, "x", words), *extra]), " ".join(words)


def numbers(data, own, worse):
    """1,000 quantities, with errors that have heavy tails."""
    truths, shared = data.normal(size=1000), 0.3 * data.standard_t(4, 1000)
    return zip(
        (truths + shared + own.normal(0, 0.15 + 0.08 * worse, 1000)).tolist(), truths.tolist(), strict=True
    )


def correlation(predictions, labels):
    return np.corrcoef(predictions, labels)[0, 1]


def words_right(predictions, labels):
    """A pooled ratio of texts, of which no prediction is stored."""
    pairs = [
        each
        for two in zip(predictions, labels, strict=True)
        for each in zip(*map(str.split, two), strict=False)
    ]
    return sum(one == other for one, other in pairs) / len(pairs)


TASKS = {
    "mAP": ("map", detections),
    "WER": ("wer", transcripts),
    "a callable of numbers": (correlation, numbers),
    "a callable of texts": (words_right, transcripts),
}


def row(title, models):
    metric, draw = TASKS[title]
    equal, worse = [], []
    # Four models share a dataset, so that no one lucky model is in many pairs.
    for dataset in range(models // 4):
        passes = [
            scored(
                [metric],
                list(draw(np.random.default_rng(dataset), np.random.default_rng([dataset, 1 + at]), at == 4)),
            )
            for at in range(5)
        ]
        equal += [judged(*two) for two in itertools.permutations(passes[:4], 2)]
        worse += [judged(passes[4], old) for old in passes[:4]]
    reds = (np.mean([any(check.fails for check in each) for each in runs]) for runs in (equal, worse))
    fixed = np.mean([each[0].verdict in ("regressed", "inconclusive") for each in equal])
    change = np.mean([each[0].change for each in worse])
    return [title, len(equal), f"{next(reds):.1%}", f"{fixed:.0%}", f"{change:+.3f}", f"{next(reds):.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=int, default=200)
    models = parser.parse_args().models
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(row, TASKS, itertools.repeat(models)))
    headers = ["score", "equal pairs", "red", "beyond 0.001", "a worse model's change", "red"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
