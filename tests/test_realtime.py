"""The Realtime API. Every event that the server sends is checked against the `openai` package's types."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import aiohttp
import numpy as np
import pydantic
import pytest
from harness import ROOT, Server, samples, wait_for
from livekit import rtc
from livekit.plugins.openai.realtime import RealtimeModel
from openai.types.realtime import RealtimeServerEvent
from scripted import save_scripted, tagged
from test_qwen3_omni import TINY
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
RATE = 24000
APPEND, COMMIT = "input_audio_buffer.append", "input_audio_buffer.commit"
AUDIO, HEARD = "response.output_audio.delta", "conversation.item.input_audio_transcription.completed"
QUESTION = "What is the capital of France?"
BRIEF = {"max_output_tokens": 12}
WRITTEN = {"output_modalities": ["text"]}
STORY = "Once upon a time there was a very small mouse who lived under the stairs. " * 40
REPLIES = {"weather": f"Let me look.\n{tagged('rain', city='Oslo')}", "dry": "It is dry.", "story": STORY, "": "Yes."}


class Session:
    def __init__(self, socket):
        self.socket, self.log = socket, []
        self.until("session.created")

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind} | fields))

    def until(self, kind):
        while True:
            self.log.append(event := json.loads(self.socket.recv(120)))
            EVENT.validate_python(event, strict=True)
            if event["type"] == kind:
                return event
            assert event["type"] != "error", event

    def seen(self, kind):
        return [event for event in self.log if event["type"] == kind]

    def sync(self):
        """Reads all that the events so far have caused at once."""
        return self.update()

    def update(self, **session):
        self.send("session.update", session={"type": "realtime"} | session)
        return self.until("session.updated")["session"]

    def append(self, pcm, size=4800):
        for at in range(0, len(pcm), size):
            self.send(APPEND, audio=base64.b64encode(pcm[at : at + size]).decode())

    def write(self, text, **fields):
        self.send("conversation.item.create", item=message(text) | fields)
        return self.until("conversation.item.done")["item"]["id"]

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")["response"]

    def words(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return words(self.until("conversation.item.retrieved")["item"])

    def audio(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.seen(AUDIO))

    def turns(self):
        self.sync()
        edges = (self.seen(f"input_audio_buffer.speech_{edge}") for edge in ["started", "stopped"])
        return [(start["audio_start_ms"], stop["audio_end_ms"]) for start, stop in zip(*edges, strict=True)]


def open_socket(server, query="", **options):
    return connect(server.url.replace("http", "ws") + "/v1/realtime" + query, max_size=None, **options)


@contextlib.contextmanager
def session_of(server, max_queue=None, **settings):
    with open_socket(server, max_queue=max_queue) as socket:
        session = Session(socket)
        session.update(**settings)
        yield session


def listening(**fields):
    return {"audio": {"input": fields}}


def detection(**fields):
    return listening(turn_detection={"type": "server_vad", "create_response": False} | fields)


def message(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def words(item):
    [part] = item["content"]
    return part.get("text", part.get("transcript"))


def cached(server):
    return server.metric("omnistage_prefix_cache_tokens_total", stage="thinker")


def pcm_of(*waves):
    return (np.clip(np.concatenate(waves), -1, 1) * 32767).astype("<i2").tobytes()


def silence(seconds):
    return np.zeros(int(RATE * seconds))


def noise(seconds, slope=0):
    """Of unit power. A slope of 0.5 makes it pink."""
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=round(RATE * seconds)))
    wave = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)) / seconds, 30) ** slope, round(RATE * seconds))
    return wave / wave.std()


@pytest.fixture(scope="module")
def france(voice):
    return samples(voice.speak(QUESTION, sample_rate=RATE, seed=1))[0]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """The voice pipeline, with a thinker that writes chosen replies at once."""
    with Server(save_scripted(tmp_path_factory.mktemp("model"), REPLIES), "--set", "failover_seconds=0") as server:
        yield server


def test_a_spoken_question_gets_a_spoken_answer_begun_in_the_silence(voice, france):
    requests = voice.metric("omnistage_requests_total", outcome="completed")
    with session_of(voice, instructions="Answer in one sentence.", **listening(transcription={})) as session:
        session.append(pcm_of(silence(1), france, silence(0.3)))
        # The transcription and the reply are both made before the turn is over, and nothing of them is sent.
        wait_for(lambda: voice.metric("omnistage_requests_total", outcome="completed") == requests + 2)
        session.sync()
        assert not session.seen(HEARD) and not session.seen("response.created")
        session.append(pcm_of(silence(0.5)))
        response = session.until("response.done")["response"]
        assert voice.metric("omnistage_requests_total", outcome="completed") == requests + 2
    assert [event["transcript"].lower() for event in session.seen(HEARD)] == [QUESTION.lower()]
    assert response["status"] == "completed" and "Paris" in words(response["output"][0])
    deltas = session.seen("response.output_audio_transcript.delta")
    assert "".join(event["delta"] for event in deltas) == words(response["output"][0])
    with session_of(voice, type="transcription") as listener:
        listener.append(session.audio() + pcm_of(silence(1)))
        assert "Paris" in listener.until(HEARD)["transcript"]


def test_a_microphone_that_is_muted_in_a_pause_does_not_keep_its_socket_from_being_idle(france):
    with Server("--set", "socket_idle_seconds=3") as server, session_of(server, **BRIEF) as session:
        session.append(pcm_of(silence(1), france, silence(0.3)))
        assert session.until("error")["error"]["code"] == "session_expired"


def test_the_example_runs_on_the_stock_client(voice, tmp_path):
    (tmp_path / "in.wav").write_bytes(voice.speak(QUESTION, seed=1))
    command = [sys.executable, ROOT / "examples/realtime.py", "in.wav", "out.wav"]
    env = os.environ | {"OPENAI_BASE_URL": voice.url + "/v1"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=120)
    assert QUESTION.lower() in printed.lower() and "Paris" in printed
    assert samples((tmp_path / "out.wav").read_bytes())[0].std() > 0.02


def test_livekit_converses_with_its_defaults(scripted, france, caplog):
    async def converse():
        async with aiohttp.ClientSession() as http:
            session = RealtimeModel(base_url=scripted.url + "/v1", api_key="unused", http_session=http).session()
            replies, heard, errors = asyncio.Queue(), [], []
            session.on("generation_created", replies.put_nowait)
            session.on("input_audio_transcription_completed", lambda event: heard.append(event))
            session.on("error", errors.append)
            await session.update_instructions("Be brief.")
            await session.update_tools([])

            async def hear():
                [reply] = [reply async for reply in (await replies.get()).message_stream]
                assert sum([frame.duration async for frame in reply.audio_stream]) > 0.2
                assert "".join([text async for text in reply.text_stream]) == "Yes."
                session.truncate(message_id=reply.message_id, modalities=["audio"], audio_end_ms=100)

            await session.generate_reply(instructions="Greet the user.")
            await hear()
            pcm = pcm_of(france, silence(1))
            session.push_audio(rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2))
            await hear()
            await session.aclose()
            assert heard[-1].is_final and heard[-1].transcript.lower() == QUESTION.lower() and not errors

    asyncio.run(asyncio.wait_for(converse(), 120))
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_turns_depend_on_the_audio_and_the_settings_alone(voice, france):
    def turns(wave, size=4800, **fields):
        with session_of(voice, **detection(**fields)) as session:
            session.append(pcm_of(wave), size)
            return session.turns()

    twice, ms = np.concatenate([silence(1), france, silence(1), france, silence(2)]), len(france) * 1000 // RATE
    (start, stop), _ = usual = turns(twice)
    assert 650 < start < 900 and 1300 + ms < stop < 1650 + ms
    assert turns(twice, 10**7) == turns(twice, 777) == usual
    assert turns(twice, prefix_padding_ms=100, silence_duration_ms=820)[0] == (start + 200, stop + 320)
    assert len(turns(twice, silence_duration_ms=1500)) == 1
    assert turns(twice, threshold=1) == []
    assert len(turns(twice * 0.05)) == len(turns(twice + noise(len(twice) / RATE, 0.5) * france.std() / 3)) == 2

    seconds = np.arange(5 * RATE) / RATE
    hum, tone = 0.3 * np.sin(314 * seconds) + 0.1 * np.sin(942 * seconds), 0.5 * np.sin(2765 * seconds)
    others = [
        silence(5),
        hum,
        tone,
        0.03 * noise(5),
        0.3 * noise(5),
        0.3 * noise(5, 0.5),
        noise(5) * (seconds % 1 < 0.02),
    ]
    assert turns(np.concatenate([wave for other in others for wave in (other, silence(2))]), 10**7) == []


def test_a_client_commits_by_itself_at_its_own_rate_and_in_g711(voice):
    def ffmpeg(data, before, after):
        command = ["ffmpeg", "-v", "error", *before.split(), "-i", "-", *after.split(), "-"]
        return subprocess.check_output(command, input=data)

    wav = voice.speak(QUESTION, seed=1)
    with session_of(voice, seed=1, **listening(turn_detection=None, transcription={"language": "en"})) as session:
        for name, options in [
            ("pcma", "-f alaw -ar 8000"),
            ("pcmu", "-f mulaw -ar 8000"),
            ("pcm", "-f s16le -ar 16000"),
        ]:
            format = {"type": f"audio/{name}"} | ({"rate": 16000} if name == "pcm" else {})
            session.send("session.update", session=listening(format=format))
            # The package's types know no other rate than 24,000.
            assert json.loads(session.socket.recv(60))["session"]["audio"]["input"]["format"] == format
            session.append(ffmpeg(wav, "", options)[:9000])
            session.send("input_audio_buffer.clear")
            session.append(ffmpeg(wav, "", options))
            session.send(COMMIT)
            assert session.until(HEARD)["transcript"].lower() == QUESTION.lower()
        assert not session.seen("input_audio_buffer.speech_started") and not session.seen("response.created")
        reply = words(session.respond(audio={"output": {"format": {"type": "audio/pcmu"}}}, **BRIEF)["output"][0])
    sent = np.frombuffer(ffmpeg(session.audio(), "-f mulaw -ar 8000", "-f s16le"), "<i2") / 32768
    assert np.abs(sent - samples(voice.speak(reply, sample_rate=8000, seed=1))[0]).max() < 0.02


def test_history_hits_the_prefix_cache_and_items_can_be_edited(voice):
    with session_of(voice, instructions=f"It is {time.time()}.", **WRITTEN, **BRIEF) as session:
        first = session.write("My name is Wilhelmina. " + "I like long walks by the sea. " * 8)
        response = session.respond(metadata={"a": "b"})
        assert (response["status"], response["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
        assert response["metadata"] == {"a": "b"} and response["output"][0]["status"] == "incomplete"
        assert not session.audio() and session.words(response["output"][0]["id"]) == words(response["output"][0])
        voice.wait_until_idle()
        before, known = cached(voice), response["usage"]["total_tokens"]
        last = session.write("What is my name?", id="mine")
        aside = session.respond(conversation="none")
        assert "Wilhelmina" in words(aside["output"][0])
        wait_for(lambda: cached(voice) - before >= known - 16)

        alone = session.respond(conversation="none", input=[{"type": "item_reference", "id": last}])
        for item_id in [first, response["output"][0]["id"]]:
            session.send("conversation.item.delete", item_id=item_id)
        assert words(session.respond()["output"][0]) == words(alone["output"][0]) != words(aside["output"][0])
        assert session.seen("conversation.item.added")[-1]["previous_item_id"] == "mine"
        session.send("conversation.item.create", item=message("First."), previous_item_id="root")
        assert session.until("conversation.item.added")["previous_item_id"] is None
    wait_for(lambda: voice.json("/v1/traces/" + aside["id"].removeprefix("resp_"))["traceEvents"])


def test_speech_interrupts_every_stage_and_the_history_keeps_what_was_heard(scripted, france):
    with session_of(scripted, **detection()) as session:
        session.write("A story, please.")
        session.send("response.create")
        item_id = session.until(AUDIO)["item_id"]
        wait_for(lambda: session.until(AUDIO) and len(session.audio()) > 6 * RATE)
        session.append(pcm_of(france[: RATE // 2]))
        response = session.until("response.done")["response"]
        assert (response["status"], response["status_details"]["reason"]) == ("cancelled", "turn_detected")
        by_clock, sent = session.until("conversation.item.truncated")["audio_end_ms"], len(session.audio())
        scripted.wait_until_idle()
        assert 0 < by_clock <= sent / 48 and STORY.startswith(heard := session.words(item_id)) and len(heard) < 500
        session.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=1000)
        assert session.words(item_id) == "Once upon a time"
        assert len(session.audio()) == sent

    with session_of(scripted, **detection(interrupt_response=False, create_response=True)) as session:
        session.write("A story, please.")
        session.send("response.create")
        session.append(pcm_of(france, silence(1)))
        session.until("input_audio_buffer.committed")
        session.send("response.cancel")
        assert session.until("response.done")["response"]["status_details"]["reason"] == "client_cancelled"
        assert words(session.until("response.done")["response"]["output"][0]) == "Yes."


def test_a_tool_is_called_and_never_spoken(scripted):
    tool = {"type": "function", "name": "rain", "parameters": {"type": "object"}}
    with session_of(scripted, tools=[tool], seed=1) as session:
        session.write("How is the weather?")
        said, call = session.respond()["output"]
        assert (words(said).strip(), call["name"], json.loads(call["arguments"])) == (
            "Let me look.",
            "rain",
            {"city": "Oslo"},
        )
        assert session.audio() == scripted.speak("Let me look.", response_format="pcm", seed=1)
        [done] = session.seen("response.function_call_arguments.done")
        assert (done["call_id"], done["arguments"], done["output_index"]) == (call["call_id"], call["arguments"], 1)
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": "dry"}
        session.send("conversation.item.create", item=output)
        assert words(session.respond()["output"][0]) == "It is dry."


def test_a_conversation_that_outgrows_the_context_goes_on_without_its_oldest_turns(scripted):
    with session_of(scripted, **WRITTEN) as session:
        rule, turns = session.write("Be kind.", role="system"), []
        for _ in range(12):
            turns.append(session.write("blah " * 300))
            response = session.respond()
            assert response["status"] == "completed" and response["usage"]["input_tokens"] < 8192 - 255
        deleted = [event["item_id"] for event in session.seen("conversation.item.deleted")]
        assert deleted[0] == turns[0] and not {rule, turns[-1]} & set(deleted)
        session.write("blah " * 2000)
        assert "context of 8192" in session.respond()["status_details"]["error"]["message"]
        session.write("Sorry.")
        assert session.respond()["status"] == "completed"


def test_a_client_that_stops_reading_pauses_alone_can_cancel_and_frees_every_stage_by_leaving(scripted):
    with session_of(scripted, max_queue=1, max_output_tokens=4000) as session:
        session.write("A story, please.")
        session.send("response.create")
        wait_for(
            lambda: (
                scripted.metric("omnistage_paused_requests", stage="decoder")
                and scripted.metric("omnistage_unread_bytes")
            )
        )
        assert scripted.text("Hello") == "Yes."
        session.send("response.cancel")
        scripted.wait_until_idle()
        assert session.until("response.done")["response"]["status"] == "cancelled"
        session.write("The story again.")
        session.send("response.create")
        session.until(AUDIO)
        session.socket.close_socket()
    scripted.wait_until_idle()
    wait_for(lambda: scripted.metric("omnistage_open_sockets") == 0)


def test_a_bad_event_gets_an_error_and_changes_nothing(voice):
    def update(**session):
        return {"type": "session.update", "session": {"instructions": "Changed."} | session}

    def create(**item):
        return {"type": "conversation.item.create", "item": message("Hi") | item}

    too_long = base64.b64encode(bytes(8000 * 301)).decode()
    cases = [
        ({"type": "dance"}, "type"),
        (update(colour="red"), "session.colour"),
        (update(model="other"), "session.model"),
        (update(audio={"output": {"voice": "nobody"}}), "session.audio.output.voice"),
        (update(audio={"output": {"speed": 9}}), "session.audio.output.speed"),
        (update(**detection(threshold=2)), "session.audio.input.turn_detection.threshold"),
        (update(**listening(noise_reduction={"type": "far_field"})), "session.audio.input.noise_reduction"),
        (update(**listening(transcription={"language": "elvish"})), "session.audio.input.transcription.language"),
        (update(**listening(transcription={"prompt": "a" * 65537})), "session.audio.input.transcription.prompt"),
        (update(tools=[{"type": "function"}]), "session.tools[0].name"),
        ({"type": "response.create", "response": {"max_output_tokens": 0}}, "response.max_output_tokens"),
        ({"type": "response.create", "response": {"temperature": 7}}, "response.temperature"),
        ({"type": APPEND, "audio": "!"}, "audio"),
        ({"type": APPEND, "audio": too_long}, "audio"),
        (create(role="king"), "item.role"),
        (create(id="mine"), "item.id"),
        (create(content=[{"type": "input_image", "image_url": "data:,"}]), "item.content[0].type"),
        (create() | {"previous_item_id": "none"}, "previous_item_id"),
        (create() | {"item": {"type": "function_call_output", "call_id": "none", "output": ""}}, "item.call_id"),
        ({"type": "conversation.item.delete", "item_id": "none"}, "item_id"),
        ({"type": "conversation.item.truncate", "item_id": "mine", "audio_end_ms": 0}, "item_id"),
        ({"type": COMMIT}, None),
        ({"type": "response.cancel"}, None),
    ]
    with session_of(voice, **listening(format={"type": "audio/pcmu"})) as session:
        session.write("Hi", id="mine")
        before = session.sync()
        for index, (event, param) in enumerate(cases):
            session.socket.send(json.dumps(event | {"event_id": str(index)}))
            error = session.until("error")["error"]
            assert (error["event_id"], error["param"]) == (str(index), param) and (param or "") in error["message"]
        for frame in ["{", "[]", b"x", "x" * (2**24 + 1)]:
            session.socket.send(frame)
            session.until("error")
        assert session.sync() == before and len(session.seen("conversation.item.added")) == 1
        session.send("response.create", response=BRIEF)
        session.send("response.create")
        assert session.until("error")["error"]["code"] == "conversation_already_has_active_response"
        assert session.until("response.done")["response"]["output"]
    with pytest.raises(InvalidStatus, match="404"), open_socket(voice, "?model=other"):
        pass
    with open_socket(voice, subprotocols=["other", "realtime"]) as socket:
        assert socket.subprotocol == "realtime"


def test_qwen3_omni_hears_the_sound_itself(france):
    stages = {"talker": {"max_tokens": 6, "ignore_eos": True}}
    with Server(*TINY) as server, session_of(server, stages=stages, max_output_tokens=8, ignore_eos=True) as session:
        broken = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
        session.send("conversation.item.create", item=message("") | {"content": [broken]})
        assert session.until("error")["error"]["param"] == "item.content[0].image_url"
        session.append(pcm_of(france, silence(1)))
        first = session.until("response.done")["response"]
        assert session.audio() and words(first["output"][0]) and first["usage"]["output_tokens"] == 8
        assert first["usage"]["input_tokens"] > 12 * len(france) / RATE
        session.update(**WRITTEN, **listening(turn_detection=None, transcription={}))
        session.append(pcm_of(france[::-1]))
        session.send(COMMIT)
        assert session.respond()["usage"]["input_tokens"] > first["usage"]["input_tokens"] + 12 * len(france) / RATE
        assert (
            session.seen("conversation.item.input_audio_transcription.failed")[0]["error"]["code"] == "no_transcriber"
        )
        server.wait_until_idle()
        before, known = cached(server), session.seen("response.done")[-1]["response"]["usage"]["input_tokens"]
        session.append(pcm_of(france[:RATE]))
        session.send(COMMIT)
        session.respond()
        wait_for(lambda: cached(server) - before >= known - 16)
        # More sounds than one request takes.
        for _ in range(33):
            session.append(pcm_of(france[:4800]))
            session.send(COMMIT)
        assert session.respond()["usage"]["output_tokens"] == 8 and session.seen("conversation.item.deleted")


def test_a_lost_stage_fails_the_response_and_a_stopping_server_finishes_it(scripted):
    """It ends the server, so it comes last."""
    with session_of(scripted, max_queue=1) as session:
        session.write("A story, please.")
        session.send("response.create")
        session.until(AUDIO)
        [decoder] = scripted.stages("decoder")
        os.kill(decoder["pid"], signal.SIGKILL)
        wait_for(lambda: [row for row in scripted.stages("decoder") if row["pid"] != decoder["pid"]])
        response = session.until("response.done")["response"]
        assert response["status"] == "failed" and "decoder" in response["status_details"]["error"]["message"]

        session.write("The story again.")
        session.send("response.create", response={"max_output_tokens": 60})
        session.until(AUDIO)
        scripted.process.terminate()
        assert session.until("response.done")["response"]["usage"]["output_tokens"] == 60
        assert session.until("error")["error"]["code"] == "shutting_down"
        with pytest.raises(ConnectionClosed, match="1001"):
            session.socket.recv(30)
    assert scripted.process.wait(30) == 0
