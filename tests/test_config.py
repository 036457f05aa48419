"""Files as people save them: each gives what a clean one does, or a message that names the cause."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import ROOT, SPEECH_ONLY, Process, Server, run, wait_for
from huggingface_hub import hf_hub_download
from scripted import save_scripted

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPELINE = '[stages.Brain]\nactor = "thinker"\nmodel = "model"\ndevice = "cpu"\nmax_requests = 4\n'
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"
NOT_UTF_8 = "it is not UTF-8 text"


def as_windows_saves(text):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode()


@pytest.fixture
def chat(tmp_path):
    """A pipeline file, beside its model."""
    (tmp_path / "model").mkdir()
    save_scripted(tmp_path / "model", {"": "All is well."})
    (tmp_path / "chat.toml").write_text(PIPELINE)
    return tmp_path / "chat.toml"


def test_a_pipeline_and_a_model_as_windows_saves_them_give_the_same_reply(chat):
    def ask():
        with Server("--config", chat) as server:
            reply = server.chat("One\ntwo")
            return reply["choices"], reply["usage"], server.stages()[0]["capacity"]

    clean, model = ask(), chat.with_name("model")
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    (model / "chat_template.jinja").write_bytes(as_windows_saves(template))
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "model.safetensors"}}')
    for file in model.glob("*.json"):
        file.write_bytes(as_windows_saves(json.dumps(json.loads(file.read_text()), indent=2)))
    untidy = PIPELINE.replace('"thinker"', '"Thinker"').replace("cpu", "CPU").replace('"model"', '" model "')
    chat.write_bytes(as_windows_saves(untidy.replace("\n", " \t\n")))
    assert ask() == clean


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("chat.toml", lambda text: text.decode().encode("utf-16"), NOT_UTF_8),
        ("chat.toml", lambda text: text.replace(b"4", b'"4"'), 'invalid type: string "4"'),
        ("chat.toml", lambda text: text.replace(b'"cpu"', "“cpu”".encode()), "device = “cpu”"),
        ("chat.toml", lambda text: text.replace(b"cpu", b"cpu "), 'got "cpu "'),
        ("model/config.json", lambda text: text.decode().encode("utf-16-le"), NOT_UTF_8),
        ("model/config.json", lambda text: text.replace(b"8192", b'"8192"'), "max_position_embeddings: invalid type"),
        ("model/config.json", lambda text: text.replace(b'"llama"', "“llama”".encode()), "at `“llama”"),
        ("model/tokenizer_config.json", lambda text: text.decode().encode("utf-16"), NOT_UTF_8),
        ("model/tokenizer_config.json", lambda _: b'{"chat_template": ""}', "is empty"),
        ("model/tokenizer.json", lambda _: POINTER, "git lfs pull"),
        ("model/model.safetensors", lambda _: POINTER, "git lfs pull"),
        ("model/model.safetensors", lambda weights: weights[: len(weights) // 2], "incomplete"),
        ("model/model.safetensors", lambda _: b"", "incomplete"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(chat, name, change, cause):
    file = chat.parent / name
    file.write_bytes(change(file.read_bytes()))
    result = run("run", "Hi", "--config", chat)
    assert result.returncode == 1 and file.name in result.stderr and cause in result.stderr, result.stderr


def test_a_voice_as_windows_saves_it_sounds_the_same_and_a_pointer_is_named(tmp_path, voice):
    weights, settings = (Path(hf_hub_download("rhasspy/piper-voices", VOICE + end)) for end in ("", ".json"))
    (tmp_path / "voice.onnx.json").write_bytes(as_windows_saves(settings.read_text()))
    (tmp_path / "voice.onnx").write_bytes(POINTER)
    assert "voice.onnx is only a Git LFS pointer" in run("serve", "--port", 0, tmp_path).stderr
    shutil.copy(weights, tmp_path / "voice.onnx")
    with Server(tmp_path) as server:
        assert server.speak("The same words.", seed=1) == voice.speak("The same words.", seed=1)


def test_a_secret_is_the_same_from_any_editor_and_utf_16_is_refused(tmp_path):
    secret, file = "a secret for the tests", tmp_path / "secret"
    file.write_bytes(as_windows_saves(f" {secret} \n\n"))
    with Server("--listen", "127.0.0.1:0", "--secret-file", file, *SPEECH_ONLY, command="gateway") as gateway:
        address = gateway.logged(r"workers join at (\S+)")[1]
        with Process(
            "worker", "--stage", "materializer", "--join", address, *SPEECH_ONLY, env={"OMNISTAGE_SECRET": secret}
        ):
            wait_for(gateway.stages)
        file.write_text(secret, "utf-16-le")
        for command in [
            ("gateway", "--secret-file"),
            ("status", "--url", gateway.url, "--api-key-file"),
            ("bench", "--url", gateway.url, "--prompts"),
        ]:
            assert f"{file}: {NOT_UTF_8}" in run(*command, file).stderr


def test_the_manuals_pipeline_runs_and_its_tables_have_every_key(tmp_path):
    page = (ROOT / "docs/configuration.md").read_text()
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", page))))
    for prefix in ("", "talker."):
        refusal = run("run", "Hi", "--set", f"{prefix}unknown=1").stderr
        assert set(re.findall(r"`(\w+)`", refusal.split("expected one of")[1])) <= listed
    (tmp_path / "voice.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1])
    result = run("run", "Hi", "--config", tmp_path / "voice.toml", "--set", "thinker.sampling.max_tokens=2")
    assert result.returncode == 0 and result.stdout.strip(), result.stderr
