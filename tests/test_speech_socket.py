"""The speech socket, as the clients of vLLM-Omni and SGLang-Omni use it."""

import json

import pytest
from harness import SPEECH_ONLY, Server, samples, wait_for
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

SENTENCES = ["Dr. Lee paid 3.50 for the figs.", "Were they ripe, or not?", "Nobody knows"]
LONG = "The rain kept falling on the old tin roof through the whole of that long night. " * 200


def open_socket(server, **options):
    return connect(server.url.replace("http", "ws") + "/v1/audio/speech/stream", max_size=None, **options)


def send(socket, kind, **fields):
    socket.send(json.dumps({"type": kind} | fields))


def receive(socket):
    message = socket.recv(120)
    return message if isinstance(message, bytes) else json.loads(message)


def configure(socket, **fields):
    send(socket, "session.config", **fields)
    assert receive(socket) == {"type": "session.configured"}


def sentences_until(socket, last):
    """Each sentence's `audio.start` and frames, and the event that ends them."""
    sentences = []
    while (event := receive(socket))["type"] != last:
        assert event["type"] == "audio.start", event
        frames = []
        while isinstance(done := receive(socket), bytes):
            frames.append(done)
        assert (done["type"], done["sentence_index"], done["error"]) == ("audio.done", event["sentence_index"], False)
        assert done["total_bytes"] == sum(map(len, frames))
        sentences.append((event, frames))
    return sentences, event


def test_sentences_do_not_depend_on_fragments_and_sound_as_they_do_over_http(voice):
    text, expected = " ".join(SENTENCES), [samples(voice.speak(sentence, seed=3)) for sentence in SENTENCES]
    with open_socket(voice) as socket:
        configure(socket, seed=3, voice="alloy")
        for utterance, size in enumerate([1, 1000]):
            for at in range(0, len(text), size):
                send(socket, "input.text", text=text[at : at + size])
            send(socket, "input.done")
            sentences, done = sentences_until(socket, "session.done")
            assert (done["total_sentences"], done["utterance_index"]) == (3, utterance)
            assert [(start["sentence_index"], start["sentence_text"]) for start, _ in sentences] == [
                *enumerate(SENTENCES)
            ]
            for (start, [wav]), (wave, rate) in zip(sentences, expected, strict=True):
                assert (start["format"], start["sample_rate"]) == ("wav", rate)
                assert int.from_bytes(wav[4:8], "little") == len(wav) - 8
                assert samples(wav)[0].tolist() == wave.tolist()
        send(socket, "session.close")
        with pytest.raises(ConnectionClosed, match="1000"):
            receive(socket)


def test_streamed_pcm_begins_before_the_text_ends_and_a_commit_flushes(voice):
    with open_socket(voice) as socket:
        configure(socket, stream_audio=True, split_granularity="clause", seed=3)
        send(socket, "input.text", text="After a long and difficult winter, they")
        start = receive(socket)
        assert (start["sentence_text"], start["format"]) == ("After a long and difficult winter,", "pcm")
        frames = []
        while isinstance(frame := receive(socket), bytes):
            frames.append(frame)
        assert len(frames) > 1 and start["sample_rate"] == 24000
        assert b"".join(frames) == voice.speak(start["sentence_text"], response_format="pcm", seed=3)
        send(socket, "input.commit")
        [(start, _)], _ = sentences_until(socket, "input.committed")
        assert (start["sentence_index"], start["sentence_text"]) == (1, "they")

        configure(socket, split_granularity="none", response_format="mp3")
        send(socket, "input.text", text="One thing. And another.")
        send(socket, "input.done")
        [(start, [_])], _ = sentences_until(socket, "session.done")
        assert (start["sentence_text"], start["format"]) == ("One thing. And another.", "mp3")


def test_a_bad_message_gets_an_error_and_the_socket_lives(voice):
    with open_socket(voice) as socket:
        for kind, fields, param in [
            ("input.text", {"text": "Too soon."}, "text"),
            ("session.config", {"voice": "nobody"}, "voice"),
            ("session.config", {"speed": 9}, "speed"),
            ("session.config", {"split_granularity": "word"}, "split_granularity"),
            ("session.config", {"ref_audio": "x"}, "ref_audio"),
            ("input.shout", {}, "type"),
        ]:
            send(socket, kind, **fields)
            error = receive(socket)
            assert (error["type"], error["param"]) == ("error", param) and param in error["message"]
        for message, code in [("{", "invalid_json"), (b"x", "invalid_json"), ("x" * 2**21, "message_too_large")]:
            socket.send(message)
            assert receive(socket)["code"] == code
        configure(socket, max_new_tokens=5)
        send(socket, "input.text", text="a" * 70_000)
        assert "65536" in receive(socket)["message"]
        send(socket, "input.text", text="This sentence is cut short.")
        send(socket, "input.done")
        _, error, _, done, end = (receive(socket) for _ in range(5))
        assert (error["code"], done["error"], end["total_sentences"]) == ("length", True, 1)
    assert voice.error("/v1/audio/speech/stream")["code"] == "not_a_socket"


def test_a_client_that_stops_reading_pauses_alone_can_cancel_and_frees_every_stage_by_leaving(voice):
    with open_socket(voice, max_queue=1) as socket:
        configure(socket, stream_audio=True, sample_rate=48000, split_granularity="none")
        send(socket, "input.text", text=LONG[:4000])
        send(socket, "input.done")
        wait_for(
            lambda: voice.metric("omnistage_paused_requests", stage="talker") and voice.metric("omnistage_unread_bytes")
        )
        assert samples(voice.speak("Others go on."))[0].any()
        send(socket, "input.cancel")
        voice.wait_until_idle()
        while isinstance(event := receive(socket), bytes) or event["type"] == "audio.start":
            pass
        # The whole text makes over 20 MB.
        assert event["error"] and event["total_bytes"] < 8e6
        assert receive(socket)["type"] == "input.cancelled"
        configure(socket, stream_audio=True)
        send(socket, "input.text", text=LONG)
        receive(socket)
        socket.close_socket()
    voice.wait_until_idle()
    wait_for(lambda: voice.metric("omnistage_open_sockets") == 0)


def test_sockets_are_limited_in_number_and_idle_time_and_finish_their_sentence_when_the_server_stops():
    limits = ["--set", "max_sockets=1", "--set", "socket_idle_seconds=2"]
    with Server(*SPEECH_ONLY, *limits) as server:
        with open_socket(server) as socket:
            with pytest.raises(InvalidStatus, match="429"), open_socket(server):
                pass
            assert receive(socket)["code"] == "session_expired"
        wait_for(lambda: server.metric("omnistage_open_sockets") == 0)
        with open_socket(server) as socket:
            configure(socket, stream_audio=True, split_granularity="none")
            send(socket, "input.text", text=LONG[:400])
            send(socket, "input.done")
            assert receive(socket)["type"] == "audio.start"
            server.process.terminate()
            while isinstance(done := receive(socket), bytes):
                pass
            assert (done["type"], done["error"]) == ("audio.done", False)
            assert [receive(socket)["type"], receive(socket)["code"]] == ["session.done", "shutting_down"]
            with pytest.raises(ConnectionClosed, match="1001"):
                receive(socket)
        assert server.process.wait(30) == 0
