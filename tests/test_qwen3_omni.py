"""Qwen3-Omni, on the reference sets and on a tiny config with random weights."""

import base64
import http.server
import json
import os
import shutil
import signal
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import CHAT, ROOT, SPEECH, Server, check_conformance, events, reference_set, run, samples, user, wait_for

OWN = ROOT / "tests/qwen3_omni"
TINY = (OWN / "tiny", "--random-weights")
STAGES = ["encoder", "thinker", "talker", "decoder"]


def settings(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def part(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": "data:x/y;base64," + base64.b64encode(data).decode()}}


def spoken(content, tokens=30, frames=60, seed=1, **fields):
    talker = {"max_tokens": frames, "ignore_eos": True}
    body = user(content, modalities=["text", "audio"], max_tokens=tokens, ignore_eos=True, temperature=1, seed=seed)
    return body | {"stages": {"talker": talker}} | fields


def hear(server, body):
    message = server.json(CHAT, body)["choices"][0]["message"]
    return message["content"], samples(message["audio"]["data"])[0]


def joined(stream):
    deltas = [chunk["choices"][0]["delta"] for chunk in events(stream)[:-1]]
    pcm = b"".join(base64.b64decode(delta.get("audio", {}).get("data", "")) for delta in deltas)
    return "".join(delta.get("content", "") for delta in deltas), np.frombuffer(pcm, "<i2") / 32768


def assert_same(heard, expected):
    assert heard[0] == expected[0] and heard[1].shape == expected[1].shape
    assert np.abs(heard[1] - expected[1]).max() < 1e-3 < expected[1].std()


def prompt_tokens(server, *parts, **fields):
    return server.chat(list(parts), max_tokens=1, **fields)["usage"]["prompt_tokens"]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Makes a file from ffmpeg's own sources."""

    def make(name, *sources, options=""):
        path = tmp_path_factory.mktemp("media") / name
        inputs = [word for source in sources for word in ("-f", "lavfi", "-i", source)]
        subprocess.run(["ffmpeg", "-v", "error", *inputs, *options.split(), path], check=True)
        return path.read_bytes()

    return make


@pytest.fixture(scope="module")
def png(make):
    return make("a.png", "testsrc=s=96x64", options="-frames:v 1")


@pytest.fixture(scope="module")
def host(png):
    """A loopback server with an image and a redirect to it. It notes what it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/a.png" else 302)
            self.send_header("location", "/a.png")
            self.end_headers()
            self.wfile.write(png)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{own.server_port}", asked
        own.shutdown()


@pytest.fixture(scope="module")
def server():
    with Server(*TINY) as server:
        yield server


@pytest.fixture(scope="module")
def answers(server, png):
    """Requests that sample at every stage, with what each gives alone."""
    contents = [f"Question {seed}" if seed % 2 else [part("image", png)] for seed in range(6)]
    bodies = [spoken(content, seed=seed) for seed, content in enumerate(contents)]
    return [(body, hear(server, body)) for body in bodies]


def check_together(server, answers):
    with ThreadPoolExecutor(len(answers)) as pool:
        list(pool.map(lambda answer: assert_same(hear(server, answer[0]), answer[1]), answers))
    server.wait_until_idle()


@pytest.mark.parametrize("name", ["qwen3_omni-a", "qwen3_omni-b"])
def test_conformance(name):
    check_conformance(reference_set(name))


def test_conformance_of_video_files_sound_in_video_and_several_clips(tmp_path):
    folder = shutil.copytree(OWN / "cases-b", tmp_path / "cases")
    (folder / "model").symlink_to(reference_set("qwen3_omni-b") / "model")
    check_conformance(folder)


def test_speech_is_the_same_without_partial_start(answers):
    with Server(*TINY, *settings("talker.options.partial_start=false")) as server:
        check_together(server, answers)


def test_speech_is_the_same_under_preemption_and_in_small_prefill_chunks(answers):
    small = ["thinker.cache_tokens=80", "talker.cache_tokens=112", "thinker.prefill_chunk=5", "talker.prefill_chunk=5"]
    with Server(*TINY, *settings(*small)) as server:
        check_together(server, answers)
        wait_for(lambda: server.metric("omnistage_preemptions_total", stage="talker"), 10)


def test_speech_is_the_same_with_two_replicas_of_each_stage(answers):
    with Server(*TINY, *settings(*(f"{stage}.replicas=2" for stage in [*STAGES, "materializer"]))) as server:
        wait_for(lambda: len(server.stages()) == 10)
        check_together(server, answers)


def test_a_request_with_media_resumes_on_another_replica(png):
    body = spoken([part("image", png)], tokens=200, frames=200)
    with Server(*TINY, *settings(*(f"{stage}.replicas=2" for stage in STAGES))) as server:
        wait_for(lambda: len(server.stages()) == 9)
        expected = hear(server, body)
        server.wait_until_idle()
        with server.open(CHAT, body | {"stream": True, "audio": {"format": "pcm16"}}) as response:
            stream = b"".join(response.readline() for _ in range(10))
            os.kill(
                wait_for(lambda: [row["pid"] for row in server.stages("talker") if row["running"]], 5)[0],
                signal.SIGKILL,
            )
            assert_same(joined(stream + response.read()), expected)


def test_speech_is_the_same_with_a_slow_thinker_or_a_slow_talker(answers):
    with Server(*TINY, *settings("thinker.worker=thinker", "talker.worker=talker")) as server:
        for stage in ("thinker", "talker"):
            pid, done = server.stages(stage)[0]["pid"], threading.Event()

            def stutter(pid=pid, done=done):
                while not done.wait(0.003):
                    os.kill(pid, signal.SIGSTOP)
                    done.wait(0.03)
                    os.kill(pid, signal.SIGCONT)

            with ThreadPoolExecutor(1) as pool:
                pool.submit(stutter)
                try:
                    check_together(server, answers)
                finally:
                    done.set()


def test_a_talker_that_never_ends_is_cut_and_a_reply_with_nothing_to_say_is_silent(server):
    endless = spoken("Hello", tokens=3, frames=None)
    assert len(hear(server, endless)[1]) == (50 + 12 * 2) * 24 - 15
    assert server.json(CHAT, endless)["choices"][0]["finish_reason"] == "length"
    assert len(hear(server, spoken("Hello", tokens=1))[1]) == 0


def test_voices_differ_and_a_stream_has_the_whole_reply(server):
    voices = [hear(server, spoken("Hello", audio={"voice": voice}))[1] for voice in ("Ada", "bo")]
    assert not np.array_equal(*voices)
    streamed = joined(server.fetch(CHAT, spoken("Hello", stream=True, audio={"format": "pcm16"})))
    assert np.array_equal(streamed[1], voices[0])


@pytest.mark.parametrize("name", ["wav", "mp3", "flac", "ogg", "m4a", "webm"])
def test_two_seconds_of_sound_in_any_format_make_26_tokens(server, make, name):
    sound = make(f"a.{name}", "sine=r=48000:d=2", options="-ac 2")
    given = {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound).decode(), "format": "wav"}}
    # AAC pads its last frame.
    assert prompt_tokens(server, given) - 10 in (26, 27 if name == "m4a" else 26)


def test_pictures_in_any_format(server, make):
    jpeg, webp = (make(name, "testsrc=s=96x64", options="-frames:v 1") for name in ("a.jpg", "a.webp"))
    assert prompt_tokens(server, part("image", jpeg), part("image", webp)) == 8 + 2 * (2 + 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)
    turned = jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]
    assert not np.array_equal(*(hear(server, spoken([part("image", image)]))[1] for image in (jpeg, turned)))
    video = part("video", make("a.mp4", "testsrc=s=96x64:d=2", "sine=d=2"))
    silent = prompt_tokens(server, video, video_min_pixels=1)
    assert silent == 10 + 2 * 6
    assert prompt_tokens(server, video, video_min_pixels=1, use_audio_in_video=True) - silent - 2 in (26, 27)


def test_a_recording_with_no_length_in_its_header_is_read_to_its_end(server, make):
    wav = make("a.wav", "sine=r=16000:d=2")
    size = wav.index(b"data") + 4
    assert prompt_tokens(server, part("audio", wav[:size] + bytes(4) + wav[size + 4 :])) == 10 + 26
    webm = part("video", make("a.webm", "testsrc=s=96x64:d=4:r=5", options="-live 1"))
    assert prompt_tokens(server, webm, video_min_pixels=1) == 10 + 4 * 6
    assert prompt_tokens(server, webm, video_min_pixels=1, video_max_frames=2) == 10 + 6


def test_no_part_of_a_stop_string_is_spoken(server):
    words = hear(server, spoken("Hello"))[0].split()
    # Both stop strings span several tokens, and start at the same one.
    short, long = (hear(server, spoken("Hello", stop=" " + " ".join(words[5:end]))) for end in (7, 10))
    assert_same(short, long)


def test_a_video_whose_clock_starts_late_has_all_its_frames(server, make):
    for start in (0, 600, 1300):
        video = part("video", make("a.mkv", "testsrc=s=96x64:d=20:r=5", options=f"-output_ts_offset {start}"))
        assert prompt_tokens(server, video, video_min_pixels=1) == 10 + 20 * 6


def test_a_cut_picture_is_refused_and_one_with_a_trailer_is_not(server, make):
    jpeg = make("a.jpg", "testsrc=s=320x240", options="-frames:v 1")
    assert prompt_tokens(server, part("image", jpeg + b"trailer")) == prompt_tokens(server, part("image", jpeg))
    mp4 = make("a.mp4", "testsrc=s=96x64:d=20:r=5", options="-movflags +faststart")
    for kind, file in [("image", jpeg), ("video", mp4), ("video", make("a.webm", "testsrc=s=96x64:d=20:r=5"))]:
        assert "damaged" in server.error(CHAT, user([part(kind, file[: len(file) // 2])]))["message"]


def test_a_long_or_large_video_is_thinned_and_scaled(server, make):
    video = part("video", make("a.mp4", "testsrc=s=1920x1080:d=8:r=1", options="-preset ultrafast"))
    assert prompt_tokens(server, video, video_max_frames=4, video_max_pixels=160 * 96) == 10 + 2 * 2 * 5


def test_bad_requests_name_their_field(server, make, png):
    for kind, data, problem in [
        ("image", b"words", "no PNG"),
        ("image", png[:200], "damaged"),
        ("image", make("a.png", "color=s=804x4", options="-frames:v 1"), "200 times"),
        ("audio", b"", "empty"),
        ("audio", png, "no WAV"),
        ("audio", make("a.wav", "sine=d=0.01"), "at least 400 samples"),
        ("audio", make("a.flac", "anullsrc=r=1000:d=1300"), "1200 s"),
        ("video", make("a.wav", "sine=d=1"), "no video"),
    ]:
        error = server.error(CHAT, user([{"type": "text", "text": "What?"}, part(kind, data)]))
        assert error["param"] == f"messages[0].content[1].{kind}_url" and problem in error["message"]
    large = part("image", make("a.png", "color=s=1600x1600", options="-frames:v 1"))
    assert "context of 2048" in server.error(CHAT, user([large]))["message"]
    assert server.error(CHAT, user("<image>"))["param"] == "messages"
    assert server.error(CHAT, spoken("Hello", audio={"voice": "cy"}))["param"] == "audio.voice"
    assert server.error(SPEECH, {"input": "Hello"})["param"] == "input"
    server.wait_until_idle()


def test_only_listed_hosts_are_fetched_from(server, host, png, tmp_path):
    address, asked = host
    (tmp_path / "a.png").write_bytes(png)

    def linked(url):
        return {"type": "image_url", "image_url": {"url": url}}

    assert "media_hosts" in server.error(CHAT, user([linked(f"http://{address}/a.png")]))["message"] and not asked
    with Server(*TINY, *settings(f'media_hosts=["{address}"]')) as fetching:
        assert prompt_tokens(fetching, linked(f"http://{address}/a.png")) == 10 + 6
        assert "302" in fetching.error(CHAT, user([linked(f"http://{address}/moved")]))["message"]
        assert "must have a `data:`" in fetching.error(CHAT, user([linked(f"file://{tmp_path}/a.png")]))["message"]
    assert asked == ["/a.png", "/moved"]


@pytest.mark.parametrize(
    "key", ["talker.options.partial_start_min_chunks", "talker.options.hue", "decoder.options.hue"]
)
def test_a_wrong_option_stops_the_start(key):
    result = run("serve", *TINY, "--port", 0, *settings(f"{key}=0"))
    assert result.returncode != 0 and key.split(".")[-1] in result.stderr


def test_a_checkpoint_that_does_not_fit_its_config_is_named(tmp_path):
    model = shutil.copytree(reference_set("qwen3_omni-b") / "model", tmp_path / "model", copy_function=shutil.copyfile)
    model.chmod(0o755)
    original = (model / "config.json").read_text()

    def refusal():
        result = run("serve", model, "--port", 0)
        assert result.returncode != 0
        return result.stderr

    for key, value, expected in [
        ("num_hidden_layers", 3, "lacks the tensor `talker.model.layers.2."),
        ("num_hidden_layers", 1, "has the tensor `talker.model.layers.1."),
        ("moe_intermediate_size", 8, "experts.0.gate_proj.weight` in"),
    ]:
        config = json.loads(original)
        config["talker_config"]["text_config"][key] = value
        (model / "config.json").write_text(json.dumps(config))
        assert expected in refusal()
    shard = model / "model-00002-of-00004.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert shard.name in refusal()
    shard.unlink()
    assert f"{shard.name} is missing" in refusal()
