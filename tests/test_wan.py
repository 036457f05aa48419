"""Video and images, on a tiny model with random weights, and on the reference sets where they are present."""

import base64
import contextlib
import io
import json
import os
import pty
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from clips import CLIP, IMAGE, IMAGES, JOBS, OMNI, SMALL, SYNC, probe
from harness import CHAT, PROGRAM, Server, check_conformance, events, reference_set, run, user, wait_for

# It outlasts any test.
ENDLESS = CLIP | {"size": "256x256", "num_frames": 61, "num_inference_steps": 1000}
FLOATS, STEPS = "omnistage_video_float_chunks_total", "omnistage_denoise_steps_total"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def serve(tiny_wan, *settings, env=None):
    return Server(tiny_wan, "--random-weights", *(f"--set={setting}" for setting in settings), env=env)


@pytest.fixture(scope="module")
def server(wan):
    return wan


def frames(server, **fields):
    return np.load(io.BytesIO(server.fetch(SYNC, CLIP | {"response_format": "npy"} | fields)))


def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def finished(server, job):
    return wait_for(lambda: (now := server.json(f"{JOBS}/{job['id']}"))["completed_at"] and now)


def pixels(file):
    command = ["ffmpeg", "-v", "error", "-i", "pipe:0", "-f", "rawvideo", "-pix_fmt", "rgb24", "pipe:1"]
    return np.frombuffer(subprocess.run(command, input=file, capture_output=True, check=True).stdout, np.uint8)


def with_ffmpeg(folder, script):
    """An environment in which ffmpeg is this shell script. The script finds the real one on its own PATH."""
    (folder / "ffmpeg").write_text(f"#!/bin/sh\nPATH='{os.environ['PATH']}'\n{script}\n")
    (folder / "ffmpeg").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize("name", ["wan-a", "wan-b", "wan-c"])
def test_conformance(name):
    check_conformance(reference_set(name))


def test_an_mp4_is_as_its_header_says(server):
    with server.open(SYNC, CLIP | {"num_frames": 8, "fps": 12, "prompt": "long " * 200}) as response:
        said = json.loads(response.headers["x-video"])
        assert probe(response.read()) == ["h264,64,32,12/1,9"]
    assert (said["size"], said["num_frames"], said["fps"], said["seconds"]) == ("64x32", 9, 12, "0.75")
    assert said["adjustments"] == [{"param": "num_frames", "requested": 8, "used": 9}] and said["prompt_truncated"]


def test_every_option_changes_the_frames_and_the_same_request_does_not(server):
    changes = [{}, {"seed": 4}, {"prompt": "a fox"}, {"negative_prompt": "blur"}, {"guidance_scale": 1}]
    changes += [{"flow_shift": 8}, {"sigmas": [1, 0.5]}, {"timesteps": [1000, 500]}, {"num_inference_steps": 4}]
    clips = [frames(server, **change).tobytes() for change in changes]
    assert len(set(clips)) == len(changes) and frames(server).tobytes() == clips[0]


@pytest.mark.parametrize(
    ("path", "change", "param", "words"),
    [
        (JOBS, {"size": "70x30"}, "width", "64x32"),
        (JOBS, {"size": "big"}, "size", "WIDTHxHEIGHT"),
        (JOBS, {"size": "4096x4096", "num_frames": 1}, "size", "pixels"),
        (JOBS, {"size": "1024x1024", "num_frames": 401}, "size", "max_step_tokens"),
        (JOBS, {"num_frames": 0}, "num_frames", "count is 1"),
        (JOBS, {"num_inference_steps": 0}, "num_inference_steps", "1 to"),
        (JOBS, {"prompt": " "}, "prompt", "blank"),
        (JOBS, {"fps": 0}, "fps", "between"),
        (JOBS, {"seconds": "soon"}, "seconds", "above 0"),
        (JOBS, {"temperature": 1}, "temperature", "no effect"),
        (JOBS, {"frame_interpolation_exp": 2}, "frame_interpolation_exp", "no effect"),
        (JOBS, {"step_index": 1}, "step_index", "not a supported"),
        (JOBS, {"preset": "faster"}, "preset", "default or fast"),
        (JOBS, {"cache_threshold": 0.1}, "cache_threshold", "no effect"),
        (SYNC, {"sigmas": [0.2, 0.5]}, "sigmas", "fall"),
        (SYNC, {"response_format": "gif"}, "response_format", "npy_f32"),
        (IMAGES, {"num_frames": 5}, "num_frames", "not a supported"),
        (IMAGES, {"response_format": "url"}, "response_format", "b64_json"),
        (IMAGES, {"output_compression": 50}, "output_compression", "100"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_queued(server, path, change, param, words):
    error = server.error(path, IMAGE | change)
    assert error["param"] == param and words in error["message"]


def test_the_fast_preset_is_asked_for_and_reported(server):
    fast = {"num_inference_steps": 10, "preset": "fast", "cache_threshold": 1000, "max_skipped_steps": 4}
    for fields, expected in [({}, ("default", 0)), (fast, ("fast", 4))]:
        with server.open(SYNC, CLIP | fields) as response:
            said = json.loads(response.headers["x-video"])
        replies = [said, finished(server, server.json(JOBS, CLIP | fields)), server.json(IMAGES, IMAGE | fields)]
        assert {(reply["preset"], reply["skipped_steps"]) for reply in replies} == {expected}
    assert not np.array_equal(frames(server, **fast), frames(server, num_inference_steps=10))


def test_uint8_and_float_give_the_same_pixels_and_uint8_moves_a_quarter_of_the_bytes(tiny_wan):
    def clip_and_bytes(server):
        clip = frames(server)
        wait_for(lambda: server.metric("omnistage_chunks_sent_total", stage="decoder") == 4)
        return clip, server.metric("omnistage_tensor_bytes_sent_total", stage="decoder")

    with serve(tiny_wan) as reduced, serve(tiny_wan, "decoder.options.uint8=false") as unreduced:
        (small, few), (large, many) = clip_and_bytes(reduced), clip_and_bytes(unreduced)
        assert np.array_equal(small, large) and small.shape == (9, 32, 64, 3) and 4 * small.size == 4 * few == many
        assert (reduced.metric(FLOATS), unreduced.metric(FLOATS, reason="disabled")) == (0, 3)
        floats = frames(reduced, response_format="npy_f32")
        assert floats.dtype == np.float32 and np.array_equal((floats * 255).round(), small)
        wait_for(lambda: reduced.metric(FLOATS, reason="float_output") == 3)
        assert "`model`" in reduced.error(SYNC, CLIP | {"enable_frame_interpolation": True})["message"]


def test_interpolation_adds_frames_between_the_clips_own(server):
    smooth = {"enable_frame_interpolation": True, "frame_interpolation_exp": 2}
    clip = frames(server, **smooth)
    assert len(clip) == 33 and np.array_equal(clip[::4], frames(server)) and not np.array_equal(clip[0], clip[1])
    job = finished(server, server.json(JOBS, CLIP | smooth))
    assert (job["num_frames"], job["fps"]) == (33, 64)
    assert probe(server.fetch(f"{JOBS}/{job['id']}/content")) == ["h264,64,32,64/1,33"]
    wait_for(lambda: server.metric(FLOATS, reason="interpolation") == 6)


def test_openais_client_runs_lists_and_deletes_jobs(server):
    videos, extra = client(server).videos, {"sigmas": [1, 0.5], "seed": 3, "fps": 2}
    made = [videos.create(prompt="42", seconds="4", size="64x32", extra_body=extra) for _ in range(3)]
    done = [finished(server, {"id": job.id}) for job in made]
    assert {(job["status"], job["progress"], job["prompt"], job["num_frames"]) for job in done} == {
        ("completed", 100, "42", 9)
    }
    content = videos.download_content(made[0].id).read()
    assert probe(content) == ["h264,64,32,2/1,9"]
    ids = [job.id for job in made]
    assert [job.id for job in videos.list(limit=2)][:3] == ids[::-1]
    assert [job.id for job in videos.list(order="asc", after=ids[0])] == ids[1:]
    assert videos.delete(ids[0]).deleted and server.error(f"{JOBS}/{ids[0]}/content", status=404)
    with pytest.raises(openai.BadRequestError, match="input_reference"):
        videos.create(prompt="a", input_reference=b"\x89PNG")
    form = urllib.request.Request(server.url + JOBS, b"torn", {"content-type": "multipart/form-data; boundary=b"})
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(form)


def test_a_short_job_overtakes_long_ones_which_wait_in_turn_and_stop_when_deleted(server):
    def state(job):
        return server.json(f"{JOBS}/{job['id']}")

    first = server.json(JOBS, ENDLESS)
    wait_for(lambda: state(first)["status"] == "in_progress")
    second = server.json(JOBS, ENDLESS)
    assert len(frames(server)) == 9
    assert (state(first)["status"], state(second)["status"], state(second)["progress"]) == ("in_progress", "queued", 0)
    assert server.error(f"{JOBS}/{first['id']}/content", status=404)["code"] == "video_not_ready"
    client(server).videos.delete(first["id"])
    wait_for(lambda: state(second)["status"] == "in_progress")
    client(server).videos.delete(second["id"])
    server.wait_until_idle()


def test_a_jobs_progress_rises_and_deleting_it_queued_or_running_leaves_no_work_and_no_file(tiny_wan, tmp_path):
    def progress():
        return server.json(f"{JOBS}/{running['id']}")["progress"]

    with serve(tiny_wan, env={"TMPDIR": str(tmp_path)}) as server:
        running, queued = (server.json(JOBS, ENDLESS | {"size": "128x128", "num_frames": count}) for count in (33, 61))
        first = wait_for(progress)
        wait_for(lambda: progress() > first)
        assert server.json(f"{JOBS}/{queued['id']}")["status"] == "queued"
        assert all(client(server).videos.delete(job["id"]).deleted for job in (queued, running))
        server.wait_until_idle()
        assert server.metric(STEPS) < 1000
        wait_for(lambda: not list(tmp_path.glob("omnistage-videos-*/*")))


def test_eight_requests_at_once_get_what_each_gets_alone(server):
    def clip(seed):
        return frames(server, seed=seed, num_inference_steps=20 + seed).astype(int)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(clip, range(8)))
    assert all(np.abs(clip(seed) - shared).max() <= 1 for seed, shared in enumerate(together))


def test_images_are_one_frame_in_each_format(server):
    expected = [frames(server, num_frames=1, seed=seed).ravel() for seed in (3, 4)]
    for name, codec in [("png", "png"), ("webp", "webp"), ("jpeg", "mjpeg")]:
        reply = client(server).images.generate(prompt="", n=2, output_format=name, extra_body=IMAGE)
        files = [base64.b64decode(image.b64_json) for image in reply.data]
        assert probe(files[0], "codec_name,width,height") == [f"{codec},64,32"]
        assert name == "jpeg" or np.array_equal([pixels(file) for file in files], expected)
    jpeg = IMAGE | {"output_format": "jpeg", "response_format": "file"}
    assert len(server.fetch(IMAGES, jpeg | {"output_compression": 20})) < len(server.fetch(IMAGES, jpeg))


def test_jobs_expire_by_size_and_by_age_and_leave_no_file(tiny_wan, tmp_path):
    def listed():
        return [job["id"] for job in server.json(JOBS)["data"]]

    with serve(tiny_wan, "video_keep_bytes=1", env={"TMPDIR": str(tmp_path)}) as server:
        jobs = [finished(server, server.json(JOBS, CLIP)) for _ in range(2)]
        wait_for(lambda: listed() == [jobs[1]["id"]])
        [folder] = tmp_path.glob("omnistage-videos-*")
        assert folder.stat().st_mode & 0o777 == 0o700 and len(list(folder.iterdir())) == 1
    assert not list(tmp_path.iterdir())
    with serve(tiny_wan, "video_keep_seconds=1", env={"TMPDIR": str(tmp_path)}) as server:
        server.json(JOBS, CLIP)
        wait_for(lambda: not listed())
        assert not list(tmp_path.glob("omnistage-videos-*/*"))


def test_a_clip_that_would_not_fit_is_refused_and_those_that_fit_take_turns(tiny_wan):
    with serve(tiny_wan, "decoder.options.memory_bytes=3000000") as server:
        assert "memory_bytes" in server.error(JOBS, CLIP | {"size": "128x64"})["message"]
        with ThreadPoolExecutor(4) as pool:
            assert [len(clip) for clip in pool.map(lambda _: frames(server), range(4))] == [9] * 4


def test_a_request_whose_replica_dies_goes_on_from_a_recent_step_to_the_same_frames(tiny_wan):
    long = {"size": "128x128", "num_inference_steps": 600}
    with serve(tiny_wan, "diffusion.worker=alone", "diffusion.replicas=2") as server, ThreadPoolExecutor() as pool:
        wait_for(lambda: len(server.stages("diffusion")) == 2)
        resumed = pool.submit(frames, server, **long)
        done = wait_for(lambda: (steps := server.metric(STEPS)) > 20 and steps)
        other, busy = sorted(server.stages("diffusion"), key=lambda row: row["running"])
        os.kill(busy["pid"], signal.SIGKILL)
        resumed = resumed.result()
        server.wait_until_idle()
        # The count can lag the steps that are sent, and the snapshot those that are done.
        assert 0 < server.metric(STEPS, replica=other["replica"]) <= 600 - done + 10
        assert np.array_equal(resumed, frames(server, **long))


def test_two_replicas_share_a_guided_request_to_the_same_frames_and_either_may_die(tiny_wan):
    def events_of(request):
        return server.json(f"/v1/traces/{request}")["traceEvents"]

    def routes_of(request):
        return [event["args"]["replicas"] for event in events_of(request) if event["ph"] == "i"]

    def under_way():
        latest = server.json("/v1/traces")["data"][0]
        return latest["outcome"] == "running" and len(events_of(latest["id"])) > 30 and latest["id"]

    def shared(**fields):
        wait_for(lambda: len(server.stages("diffusion")) == 2)
        server.wait_until_idle()
        with server.open(SYNC, CLIP | {"response_format": "npy"} | fields) as response:
            return np.load(io.BytesIO(response.read())), routes_of(response.headers["x-request-id"])

    small_passes, long = "diffusion.options.batch_tokens=40", {"num_inference_steps": 600}
    settings = [small_passes, "diffusion.worker=alone", "diffusion.replicas=2", "diffusion.options.split_guidance=true"]
    with serve(tiny_wan, *settings) as server, serve(tiny_wan, small_passes) as alone, ThreadPoolExecutor() as pool:
        fast = {"num_inference_steps": 12, "preset": "fast", "cache_threshold": 2}
        for fields, legs in [({}, 5), (fast, 5), ({"guidance_scale": 1}, 4), ({"num_frames": 5}, 4)]:
            clip, [route] = shared(**fields)
            assert len(route) == legs and np.array_equal(clip, frames(alone, **fields))
        together = pool.map(lambda seed: frames(server, seed=seed, num_inference_steps=30), range(4))
        assert all(
            np.array_equal(clip, frames(alone, seed=seed, num_inference_steps=30)) for seed, clip in enumerate(together)
        )

        expected = frames(alone, **long)
        for leg in (1, 4):
            running = pool.submit(shared, **long)
            [route] = routes_of(wait_for(under_way))
            [victim] = [row["pid"] for row in server.stages("diffusion") if row["replica"] == route[leg]]
            os.kill(victim, signal.SIGKILL)
            clip, routes = running.result()
            assert [len(route) for route in routes] == [5, 4] and np.array_equal(clip, expected)
        server.wait_until_idle()


def test_a_materializer_lost_in_mid_file_lets_an_array_and_an_mp4_go_on_to_the_same_bytes(tiny_wan):
    def read_with_a_loss(request):
        wait_for(lambda: len(server.stages("materializer")) == 2)
        # The file is more than the socket and the window hold, so it is unfinished until it is read.
        with server.open(SYNC, request) as response:
            [busy] = wait_for(lambda: [row for row in server.stages("materializer") if row["running"]])
            os.kill(busy["pid"], signal.SIGKILL)
            wait_for(lambda: busy["pid"] not in [row["pid"] for row in server.stages()])
            return response.read()

    array = CLIP | {"size": "128x128", "response_format": "npy_f32"}
    with serve(tiny_wan, "materializer.replicas=2") as server:
        for request in (array, CLIP | {"size": "384x384", "num_frames": 17, "num_inference_steps": 1, "fps": 1}):
            assert read_with_a_loss(request) == server.fetch(SYNC, request)


def test_a_failing_ffmpeg_fails_its_job_alone(tiny_wan, tmp_path):
    with serve(tiny_wan, env=with_ffmpeg(tmp_path, "echo no encoder >&2; exit 1")) as server:
        job = finished(server, server.json(JOBS, CLIP))
        assert job["status"] == "failed" and "no encoder" in job["error"]["message"]
        assert server.error(f"{JOBS}/{job['id']}/content", status=422) and server.error(SYNC, CLIP, status=500)
        assert len(frames(server)) == 9


def test_health_and_speech_go_on_while_ffmpeg_holds_up_a_clip(tiny_wan, tmp_path):
    script = f'while [ -e {tmp_path}/hold ]; do sleep 0.05; done; exec ffmpeg "$@"'
    (tmp_path / "hold").touch()
    with Server(tiny_wan, *OMNI, env=with_ffmpeg(tmp_path, script)) as server:
        job = server.json(JOBS, CLIP | {"size": "256x256", "num_frames": 17})
        # These frames are more than a pipe holds.
        wait_for(lambda: server.metric("omnistage_inbox_bytes", stage="materializer") > 0)
        assert server.json("/health") and len(server.speak("Still talking.")) > 1000
        waiting = server.json(f"{JOBS}/{job['id']}")
        assert (waiting["status"], waiting["progress"]) == ("in_progress", 90)
        (tmp_path / "hold").unlink()
        assert finished(server, job)["status"] == "completed"


def test_a_chat_reply_is_spoken_and_filmed_into_one_mp4(omni):
    request = user("Hi", modalities=["text", "audio", "video"], video=SMALL | {"num_frames": 9}, max_tokens=20, seed=1)
    message = omni.json(CHAT, request)["choices"][0]["message"]
    file = base64.b64decode(message["video"]["data"])
    assert probe(file, "codec_name") == ["h264", "aac"]
    assert np.array_equal(pixels(file), pixels(omni.fetch(SYNC, CLIP | {"prompt": message["content"], "seed": 1})))

    deltas = [chunk["choices"][0]["delta"] for chunk in events(omni.fetch(CHAT, request | {"stream": True}))[:-1]]
    video = [delta["video"] for delta in deltas if "video" in delta]
    progress = [part["progress"] for part in video if "progress" in part]
    assert progress == sorted(progress) and {0, 30, 60, 90, 99} <= set(progress)
    assert b"".join(base64.b64decode(part.get("data", "")) for part in video) == file

    silent = omni.json(CHAT, request | {"modalities": ["video"]})["choices"][0]["message"]
    assert probe(base64.b64decode(silent["video"]["data"]), "codec_name") == ["h264"]
    assert omni.error(CHAT, request | {"audio": {"format": "wav"}})["param"] == "audio.format"
    assert omni.error(CHAT, request | {"modalities": ["text"]})["param"] == "video"
    omni.wait_until_idle()


def test_run_writes_a_clip_with_a_progress_bar_or_an_image(tiny_wan, tmp_path):
    arguments = ["run", "a heron", "--model", tiny_wan, "--random-weights", "--field", "size=64x32"]
    screen, terminal = pty.openpty()
    command = [PROGRAM, *arguments, "--field", "num_frames=8", "-o", tmp_path / "clip.mp4"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(screen, 4096):
                shown += piece
    os.close(screen)
    assert process.returncode == 0 and b"% " in shown and b"9 in place of 8" in shown, shown
    assert probe((tmp_path / "clip.mp4").read_bytes()) == ["h264,64,32,16/1,9"]
    assert run(*arguments, "-o", tmp_path / "still.png").returncode == 0
    assert probe((tmp_path / "still.png").read_bytes(), "codec_name") == ["png"]
