import time

import numpy as np

LOGITS = (np.arange(64, dtype="f").reshape(8, 8) * 7 % 11) / 4


class Bigram:
    def __call__(self, inputs):
        if "input_ids" in inputs:
            return {"logits": LOGITS[inputs["input_ids"]]}
        return {"text": np.array(["turn left"])}

    def generate(self, prompt, max_tokens):
        for _ in range(max_tokens):
            time.sleep(0.001)
            yield " " + prompt.split()[-1]


def load(case):
    return Bigram()
