"""A model that turns waveforms at 16 kHz into text."""

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

NAME = "openai/whisper-tiny"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load(case):
    torch.set_num_threads(case.threads)
    processor = WhisperProcessor.from_pretrained(NAME)
    model = WhisperForConditionalGeneration.from_pretrained(NAME, dtype=DTYPES[case.precision]).eval()

    def transcribe(inputs):
        (waveforms,) = inputs.values()
        features = processor(list(waveforms), sampling_rate=16_000, return_tensors="pt").input_features
        with torch.inference_mode():
            tokens = model.generate(features.to(model.dtype), language="en", max_new_tokens=40)
        return {"text": np.array(processor.batch_decode(tokens, skip_special_tokens=True))}

    return transcribe
