"""llama.cpp on SmolLM2-135M with 16-bit weights, called in this process with no server around it."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())


def write_gguf(path: Path) -> None:
    heads = {"q_proj": CONFIG["num_attention_heads"], "k_proj": CONFIG["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(CONFIG["hidden_size"])
    writer.add_block_count(CONFIG["num_hidden_layers"])
    writer.add_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(CONFIG["rope_theta"])
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    writer.add_vocab_size(CONFIG["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates adjacent pairs.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        stored = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def keep_quiet(*_: object) -> None:
    """Its log would bury the table."""


def load_model() -> Any:
    llama_cpp.llama_log_set(keep_quiet, None)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder) / "model.gguf")
        llama_cpp.llama_backend_init()
        return llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())


class Context:
    def __init__(self, model: Any, clients: int) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max = 2048, clients
        params.n_threads = params.n_threads_batch = os.cpu_count()
        self.context, self.clients = llama_cpp.llama_init_from_model(model, params), clients
        self.batch = llama_cpp.llama_batch_init(2048, 0, 1)
        self.cached: list[int] = []

    def decode(self, tokens: list[int]) -> None:
        """Appends the same tokens to every client's sequence."""
        start, batch = len(self.cached), self.batch
        self.cached += tokens
        rows = [(client, position) for client in range(self.clients) for position in range(start, len(self.cached))]
        batch.n_tokens = len(rows)
        for row, (client, position) in enumerate(rows):
            batch.token[row], batch.pos[row] = self.cached[position], position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, client
            batch.logits[row] = position == len(self.cached) - 1
        assert llama_cpp.llama_decode(self.context, batch) == 0

    def prefill(self, prompt: list[int]) -> None:
        """Keeps what the last prompt shares with this one, as llama.cpp's server does."""
        shared = len(os.path.commonprefix([self.cached, prompt[:-1]]))
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, shared, -1)
        del self.cached[shared:]
        self.decode(prompt[shared:])

    def greedy(self, prompt: list[int]) -> Iterator[int]:
        self.prefill(prompt)
        while True:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), [CONFIG["vocab_size"]])
            yield (token := int(logits.argmax()))
            self.decode([token])

    def tokens_per_second(self, prompt: list[int], steps: int) -> float:
        """The bare decode rate, with no sampling."""
        self.prefill(prompt)
        start = time.perf_counter()
        for step in range(steps):
            self.decode([100 + step])
        return steps * self.clients / (time.perf_counter() - start)
