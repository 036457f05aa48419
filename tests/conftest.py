import json

import pytest
from clips import OMNI
from harness import Server


@pytest.fixture(scope="session")
def voice():
    """The default pipeline, on real weights."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """The config files of a video model, for `--random-weights`."""
    folder = tmp_path_factory.mktemp("wan")
    transformer = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 24, "freq_dim": 8, "text_dim": 16}
    transformer |= {"in_channels": 4, "num_layers": 2, "rope_max_seq_len": 256, "eps": 1e-6}
    text = {"vocab_size": 100, "eos_token_id": 1, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2}
    text |= {"num_layers": 1, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    vae = {"z_dim": 4, "base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1}
    vae |= {"temperal_downsample": [False, True, True], "latents_mean": [0, 1, 0, -1], "latents_std": [1, 2, 1, 0.5]}
    files = {
        "model_index.json": {},
        "scheduler/scheduler_config.json": {"flow_shift": 3},
        "text_encoder/config.json": text | {"layer_norm_epsilon": 1e-6},
        "transformer/config.json": transformer,
        "vae/config.json": vae,
        # With random weights, only its name counts.
        "rife/flownet.pkl": "",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def wan(tiny_wan):
    with Server(tiny_wan, "--random-weights", f"--set=materializer.model={tiny_wan / 'rife'}") as server:
        yield server


@pytest.fixture(scope="module")
def omni(tiny_wan):
    with Server(tiny_wan, *OMNI) as server:
        yield server
