"""Converts SmolLM2 for llama.cpp, and runs its server on this machine's loopback address."""

import json
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTROL, _NORMAL = 3, 1


def convert(target):
    """Writes the model as a GGUF file in fp16."""
    import gguf
    import ml_dtypes  # noqa: F401 - It teaches numpy the type of the weights.
    import numpy as np
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config, tokeniser, chat = (
        json.loads(Path(hf_hub_download(REPOSITORY, f"{name}.json")).read_text(encoding="utf-8"))
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, added = tokeniser["model"]["vocab"], {each["id"] for each in tokeniser["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([_CONTROL if at in added else _NORMAL for at in range(len(vocabulary))])
    merges = tokeniser["model"]["merges"]
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, values in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, and transformers its two halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = values.astype(np.float32).astype(np.float16 if values.ndim > 1 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantise(source, kind):
    target = source.with_name(f"{kind}.gguf")
    subprocess.run(["llama-quantize", source, target, kind], check=True, capture_output=True)
    return target


class Server:
    def __init__(self, port, log):
        self.url, self._log = f"http://127.0.0.1:{port}/v1", log

    def timings_ms(self):
        """For each request so far, by the server's own log: its prompt, and each token after the first."""
        log = self._log.read_text(errors="replace")
        prompts = re.findall(r"prompt eval time = +([0-9.]+) ms", log)
        later = re.findall(r"(?<!prompt) eval time = +([0-9.]+) ms / +([0-9]+) tokens", log)
        return [
            (float(first), float(ms) / (int(tokens) - 1))
            for first, (ms, tokens) in zip(prompts, later, strict=True)
        ]


@contextmanager
def serving(model, *arguments):
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = model.with_suffix(f".{port}.log")
    command = [
        "llama-server",
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        "--no-ui",
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "-t", "1", "-c", "512", "-np", "1", *arguments], stdout=output, stderr=output
        )
    try:
        deadline_s = time.monotonic() + 120
        while True:
            try:
                httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                break
            except httpx.HTTPError:
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError(f"llama-server did not start:\n{log.read_text()}") from None
                time.sleep(0.1)
        yield Server(port, log)
    finally:
        process.kill()
        process.wait()
