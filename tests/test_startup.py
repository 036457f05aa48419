"""Start-up and placement: settings, readiness, memory, addresses and neighbours."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

from harness import PROGRAM, ROOT, SPEECH, SPEECH_ONLY, Process, Server, run, wait_for
from scripted import save_scripted

SECRET = {"OMNISTAGE_SECRET": "a secret for the tests"}


def test_an_override_applies_to_its_stage_alone_and_an_unknown_key_is_an_error():
    with Server(*SPEECH_ONLY, "--set", "decoder.max_requests=3") as server:
        capacities = {row["stage"]: row["capacity"] for row in server.stages()}
        assert capacities == {"talker": 16, "decoder": 3, "materializer": 32}
    for key in ("colour", "talker.colour", "talker.sampling.colour", "talker.options.colour"):
        result = run("serve", "--port", 0, *SPEECH_ONLY, "--set", f"{key}=red")
        assert result.returncode == 1 and "unknown" in result.stderr and "colour`" in result.stderr, result.stderr


def test_stages_load_side_by_side_and_the_server_is_ready_only_after_the_last(tmp_path):
    def is_being_read(name):
        with contextlib.suppress(OSError):
            pipes[name] = os.open(tmp_path / name / "generation_config.json", os.O_WRONLY | os.O_NONBLOCK)
        return name in pipes

    # Each stage stops in mid-load, at a file that is a pipe. Two of them share a process.
    workers, pipes = {"a": "one", "b": "one", "c": "other"}, {}
    for name in workers:
        (tmp_path / name).mkdir()
        os.mkfifo(save_scripted(tmp_path / name, {"": "Yes."}) / "generation_config.json")
    stages = (f"stages.{name} = {{actor='thinker', model='{name}', worker='{key}'}}" for name, key in workers.items())
    (tmp_path / "three.toml").write_text("\n".join(stages))
    with Process("serve", "--port", 0, "--config", tmp_path / "three.toml") as process:
        for name in workers:
            wait_for(lambda name=name: is_being_read(name))
        for pipe in pipes.values():
            assert "ready in" not in process.log()
            os.write(pipe, b"{}")
            os.close(pipe)
        process.logged("ready in")


def test_a_ready_worker_has_already_run_its_model():
    """Code is paged in when it first runs. The first request takes 0.7 MB more of it, and 7 MB with no warm-up."""

    def code_kb():
        status = Path(f"/proc/{server.stages('talker')[0]['pid']}/status").read_text()
        return int(re.search(r"RssFile:\s+(\d+)", status)[1])

    with Server(*SPEECH_ONLY) as server:
        before = code_kb()
        server.speak("Hello there.")
        assert code_kb() - before < 3500


def test_stages_that_cannot_fit_are_refused_with_their_needs(tmp_path):
    config = json.loads((ROOT / "tests/qwen3_omni/tiny/config.json").read_text())
    sizes = {"num_experts": 128, "moe_intermediate_size": 1 << 15, "hidden_size": 1 << 12, "num_hidden_layers": 64}
    config["thinker_config"]["text_config"] |= sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = run("serve", "--port", 0, tmp_path, "--random-weights", "--device", "cpu")
    needs = dict(re.findall(r"(\w+) (\d+) bytes", result.stderr))
    assert result.returncode == 1 and set(needs) == {"encoder", "thinker", "talker", "decoder"}, result.stderr
    assert int(needs["thinker"]) > 1 << 40 > int(needs["talker"])


def forward(door, address):
    """Passes each connection on, as a router in front of a host does."""

    def copy(source, sink):
        with contextlib.suppress(OSError), source:
            shutil.copyfileobj(source.makefile("rb", 0), sink.makefile("wb", 0))

    with contextlib.suppress(OSError):
        while near := door.accept()[0]:
            far = socket.create_connection(address)
            for ends in [(near, far), (far, near)]:
                threading.Thread(target=copy, args=ends, daemon=True).start()


def test_peers_dial_the_advertised_address_and_name_it_while_it_is_missing():
    with (
        socket.socket() as door,
        Server("--listen", "127.0.0.1:0", *SPEECH_ONLY, command="gateway", env=SECRET) as gateway,
    ):
        door.bind(("127.0.0.3", 0))
        port, join = door.getsockname()[1], ["--join", gateway.logged(r"workers join at (\S+)")[1], *SPEECH_ONLY]
        apart = ["--bind", f"127.0.0.2:{port}", "--advertise", "127.0.0.3"]
        with Process("worker", "--stage", "talker", "decoder", *join, env=SECRET) as producer:
            wait_for(lambda: len(gateway.stages()) == 2)
            assert "materializer" in gateway.error("/ready", status=503)["message"]
            with Process("worker", "--stage", "materializer", *apart, *join, env=SECRET):
                wait_for(lambda: gateway.open("/ready").status == 200)
                with gateway.open(SPEECH, {"input": "Hello."}):
                    producer.logged(f"no link to the materializer stage at tcp://127.0.0.3:{port}")
                door.listen()
                threading.Thread(target=forward, args=(door, ("127.0.0.2", port)), daemon=True).start()
                assert gateway.speak("Through the door.")


def test_two_servers_on_one_host_share_no_socket(voice):
    def sockets(server):
        pids = {server.process.pid, *(row["pid"] for row in server.stages())}
        held = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
        rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        return {row[7] for row in rows if len(row) > 7 and f"socket:[{row[6]}]" in held}

    expected = voice.speak("Each to its own.", seed=1)
    with Server(*SPEECH_ONLY) as other:
        assert sockets(voice) and sockets(other) and sockets(voice).isdisjoint(sockets(other))
        assert other.speak("Each to its own.", seed=1) == expected
    assert voice.speak("Each to its own.", seed=1) == expected


def test_a_command_that_prints_ends_quietly_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        result = subprocess.run([PROGRAM, "completions", "bash"], stdout=closed, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


def test_a_model_is_found_by_a_relative_path_under_a_long_tmpdir_and_workers_share_the_log_level(tmp_path):
    long = tmp_path / ("long" * 30)
    long.mkdir()
    options = {"cwd": ROOT / "tests/qwen3_omni/tiny", "env": os.environ | {"TMPDIR": str(long)}}
    result = run(
        "run", "Hi", "--model=.", "--random-weights", "--set=thinker.sampling.max_tokens=2", "--log=error", **options
    )
    assert result.returncode == 0 and result.stdout and not result.stderr, result.stderr
