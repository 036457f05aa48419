"""The web console, in headless Chromium. Its microphone plays speech that the server made."""

import contextlib
import http.server
import json
import re
import shutil
import threading
import wave
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from clips import probe
from harness import CHAT, ROOT, SPEECH, Server, samples, slow_client, user, wait_for
from playwright.sync_api import expect, sync_playwright

KEY = "open-sesame"
MARKUP = "<img src=/health onerror=alert(1)> <b>bold</b> &amp;"
STORY = "Tell me a long story about a dragon."

# Keeps each piece of sound that the page starts.
SPY = """
window.pieces = [];
const { start } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  const samples = this.buffer.getChannelData(0);
  pieces.push((this.piece = { at: when * 24000, now: this.context.currentTime * 24000, samples, over: false }));
  this.addEventListener("ended", () => (this.piece.over = true));
  start.call(this, when);
};
"""
PLAYED = "pieces.flatMap(({ samples }) => [...samples])"
IS_SILENT = "pieces.every(({ over }) => over)"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Chromium reads this file anew whenever a page opens the microphone."""
    return tmp_path_factory.mktemp("microphone") / "speech.wav"


@pytest.fixture(scope="module")
def browser(recording):
    program = shutil.which("chromium")
    assert program, "these tests need chromium on the PATH"
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={recording}%noloop"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a server's console. No page may log an error, but for the given statuses, or reach another origin."""
    context = browser.new_context(
        viewport={"width": 1440, "height": 900}, permissions=["microphone"], reduced_motion="reduce"
    )
    context.set_default_timeout(60_000)
    context.add_init_script(SPY)
    problems = []

    def visit(server, *statuses):
        def on_message(message):
            if message.type in ("error", "warning") and not any(f"status of {it}" in message.text for it in statuses):
                problems.append(message.text)

        def on_request(request):
            if urlsplit(request.url.removeprefix("blob:")).netloc not in (urlsplit(server.url).netloc, ""):
                problems.append(request.url)

        page = context.new_page()
        page.on("console", on_message)
        page.on("pageerror", problems.append)
        page.on("request", on_request)
        page.on("websocket", on_request)
        page.goto(server.url)
        return page

    yield visit
    context.close()
    assert not problems


@contextlib.contextmanager
def other_site():
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def friend():
    with other_site() as origin:
        yield origin


@pytest.fixture(scope="module")
def guarded(friend):
    with Server("--api-key", KEY, "--allow-origin", friend) as server:
        yield server


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def until(page, expression):
    wait_for(lambda: page.evaluate(expression))


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished_reply(page, index):
    reply = page.locator(".assistant").nth(index)
    expect(button(reply, "Trace")).to_be_visible()
    return reply


def say(page, server, recording, text):
    speech, rate = samples(server.speak(text, seed=1))
    with wave.open(str(recording), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((np.pad(speech, (rate, 2 * rate)) * 32767).astype("<i2").tobytes())
    button(page, "Microphone").click()
    expect(button(page, "Microphone")).to_have_attribute("aria-pressed", "true")


def socket_events(page):
    seen = []

    def watch(socket):
        for direction in ("framesent", "framereceived"):
            socket.on(direction, lambda frame: seen.append(json.loads(frame)))

    page.on("websocket", watch)
    return lambda kind: [event for event in seen if event["type"] == kind]


def test_every_file_is_served_under_the_policy(voice):
    for file in (ROOT / "console").iterdir():
        with voice.open("/" if file.name == "index.html" else f"/console/{file.name}") as response:
            assert response.read() == file.read_bytes()
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    voice.error("/console/missing.js", status=404)


def test_a_typed_question_is_answered_aloud_and_traced(visit, voice):
    page = visit(voice)
    expect(page.get_by_role("tab")).to_have_text(["Chat", "Speech"])
    with page.expect_response(voice.url + CHAT) as asked:
        send(page, "What is the capital of France?")
    reply = finished_reply(page, 0)
    expect(reply).to_contain_text(re.compile(r"Paris.*first token [\d.]+ m?s.*first audio [\d.]+ m?s", re.S))
    assert np.std(page.evaluate(PLAYED)) > 0.01

    button(reply, "Trace").click()
    request_id = asked.value.headers["x-request-id"]
    expect(page.locator("#trace > header")).to_contain_text(request_id)
    expect(page.locator("#requests [aria-current=true]")).to_contain_text(re.compile("spoken chat.*completed"))
    edges = ["thinker → gateway", "thinker → talker", "talker → decoder", "decoder → materializer"]
    wait_for(lambda: sorted(page.locator(".lane h3").all_inner_texts()) == sorted([*edges, "materializer → gateway"]))

    def messages():
        return sum("from" in event["args"] for event in voice.json(f"/v1/traces/{request_id}")["traceEvents"])

    wait_for(lambda: f"{messages()} messages" in page.locator("#trace > header").inner_text())


def test_stop_ends_the_sound_and_the_request(visit, voice):
    page = visit(voice)
    send(page, STORY)
    until(page, "pieces.length")
    button(page, "Stop").click()
    expect(finished_reply(page, 0)).to_contain_text("stopped")
    until(page, IS_SILENT)
    expect(page.locator("#requests button").first).to_contain_text("cancelled")
    voice.wait_until_idle()


def test_a_refused_question_is_not_lost_or_sent_again(visit, voice):
    page, long = visit(voice, 400), "a b " * 6000 + "c"
    page.get_by_label("Speak replies").uncheck()
    send(page, long)
    expect(page.locator(".assistant .error")).to_contain_text("context")
    expect(page.get_by_label("Message", exact=True)).to_have_value(long)
    with page.expect_request(voice.url + CHAT) as asked:
        send(page, "Hello!")
    assert asked.value.post_data_json == user("Hello!", stream=True)


def test_markup_stays_text_and_a_cut_stream_is_an_error(visit, voice):
    page, chunk = visit(voice), {"choices": [{"delta": {"content": MARKUP}}]}
    # No prompt makes a small model write this for certain.
    streams = [[chunk, {"error": {"message": MARKUP}}], [chunk]]
    with voice.open(CHAT, user("Hi", max_tokens=1)) as real:
        headers = {"x-request-id": real.headers["x-request-id"]}

    def answer(route):
        route.fulfill(headers=headers, body="".join(f"data: {json.dumps(event)}\n\n" for event in streams.pop(0)))

    page.route(voice.url + CHAT, answer)
    send(page, MARKUP)
    expect(page.locator("#turns p")).to_have_text([MARKUP] * 3)
    send(page, "Again")
    expect(page.locator("#turns .error").last).to_have_text("The connection broke before the end.")
    expect(page.locator("#turns p *")).to_have_count(0)


def test_the_microphone_and_the_keyboard_share_a_conversation(visit, voice, recording):
    page = visit(voice)
    seen = socket_events(page)
    send(page, "Say hello.")
    greeting = finished_reply(page, 0).locator(".words").text_content()
    say(page, voice, recording, "What is the capital of France?")
    expect(page.locator(".spoken")).to_contain_text("France")
    expect(finished_reply(page, 1)).to_contain_text(re.compile("Paris.*first audio", re.S))
    button(page, "Microphone").click()
    send(page, "What is the capital of Italy?")
    reply = finished_reply(page, 2)
    expect(reply).to_contain_text("Rome")
    typed = [event["item"]["content"][0]["text"] for event in seen("conversation.item.create")]
    assert typed == ["Say hello.", greeting, "What is the capital of Italy?"]
    button(reply, "Trace").click()
    expect(page.locator("#trace > header")).to_contain_text(seen("response.done")[-1]["response"]["id"][5:])
    expect(page.locator(".lane h3").last).to_have_text("materializer → gateway")
    expect(page.locator("#chat > .error")).to_be_empty()


def test_speaking_up_silences_a_reply_and_truncates_it(visit, voice, recording):
    page = visit(voice)
    seen = socket_events(page)
    say(page, voice, recording, STORY)
    until(page, "pieces.length")
    button(page, "Microphone").click()
    say(page, voice, recording, "Wait, please stop talking for a moment, because I have something else to ask you.")
    reply = page.locator(".assistant").first
    expect(reply).to_contain_text("interrupted")
    until(page, IS_SILENT)
    expect(reply.locator("del")).not_to_be_empty()
    [truncation], [kept] = seen("conversation.item.truncate"), seen("conversation.item.retrieved")
    assert 0 < truncation["audio_end_ms"] <= len(page.evaluate(PLAYED)) / 24
    assert reply.locator(".words").evaluate("words => words.firstChild.textContent") == (
        kept["item"]["content"][0]["transcript"].strip()
    )


def test_speech_plays_without_gaps_and_downloads_as_it_was_heard(visit, voice):
    page = visit(voice, 400)
    page.get_by_role("tab", name="Chat").press("ArrowRight")
    page.get_by_label("Text").fill("Hello there. It is a fine day.")
    page.get_by_role("slider").fill("1.5")
    with page.expect_request(voice.url + SPEECH) as asked:
        button(page, "Speak").click()
    expect(button(page.locator("#take"), "Trace")).to_be_visible()
    assert asked.value.post_data_json["speed"] == 1.5

    # A piece starts where the last one ends, unless the server was too late for that.
    pieces = page.evaluate("pieces.map(({ at, now, samples }) => [at, now, at + samples.length])")
    joins = [at - end for (_, _, end), (at, now, _) in zip(pieces, pieces[1:], strict=False) if now + 1 < end]
    assert joins and np.abs(joins).max() < 1e-3

    def download(name):
        page.get_by_label("File format").select_option(name)
        with page.expect_download() as file:
            button(page, "Download").click()
        assert file.value.suggested_filename == f"speech.{name}"
        return Path(file.value.path()).read_bytes()

    assert np.array_equal(np.frombuffer(download("pcm"), "<i2") / 32768, page.evaluate(PLAYED))
    assert probe(download("flac"), "codec_name") == ["flac"]
    page.get_by_label("Text").fill("a" * 5000)
    button(page, "Speak").click()
    expect(page.locator("#speech > .error")).to_contain_text("4096")


def test_a_clip_shows_progress_is_cancelled_and_plays(visit, omni):
    page = visit(omni, 400)
    page.get_by_role("tab", name="Video").click()

    def generate(size, frames, steps):
        for label, value in {"Prompt": MARKUP, "Size": size, "Frames": frames, "Steps": steps}.items():
            page.get_by_label(label, exact=True).fill(str(value))
        button(page, "Generate").click()

    generate("65x32", 9, 3)
    expect(page.locator("#video > .error")).to_contain_text("64x32")
    generate("192x192", 33, 1000)
    expect(page.locator(".screen")).to_contain_text(re.compile("Rendering, [1-9]"))
    button(page, "Cancel").click()
    expect(page.locator(".clip")).to_have_count(0)
    omni.wait_until_idle()

    generate("64x32", 8, 3)
    until(page, "document.querySelector('video')?.currentTime")
    assert page.locator("video").evaluate("video => [video.videoWidth, video.videoHeight]") == [64, 32]
    expect(page.locator(".clip > p")).to_have_text(MARKUP)
    expect(page.locator(".clip")).to_contain_text("num_frames 8 became 9")
    button(page, "Trace").click()
    expect(page.locator("#waterfall")).to_contain_text("diffusion → video-decoder")


@pytest.mark.parametrize("width", [1440, 360])
def test_cables_join_their_stages_and_pass_behind_none(visit, omni, width):
    page, pipeline = visit(omni), omni.json("/v1/stages")
    page.set_viewport_size({"width": width, "height": 900})
    expect(page.locator(".stage")).to_have_count(len(pipeline["stages"]))
    expect(button(page, "Microphone")).to_be_hidden()
    touched = """[...document.querySelectorAll(".cables > path")].map((path) => {
      const names = Array.from({ length: 101 }, (_, step) => {
        const point = path.getPointAtLength((path.getTotalLength() * step) / 100);
        const { x, y } = point.matrixTransform(path.getScreenCTM());
        return [...document.querySelectorAll(".stage")].find((stage) => {
          const { left, right, top, bottom } = stage.getBoundingClientRect();
          return x > left - 2 && x < right + 2 && y > top - 2 && y < bottom + 2;
        })?.ariaLabel;
      });
      return [...new Set(names.filter(Boolean))];
    })"""
    wait_for(lambda: page.evaluate(touched) == pipeline["edges"], 10)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_graph_shows_a_stall_for_credit(visit, voice):
    page = visit(voice)
    stage = page.get_by_role("article", name="materializer")
    expect(stage).to_contain_text("1 replica")
    with slow_client(voice, SPEECH, {"input": "This goes on and on. " * 150, "response_format": "pcm"}):
        expect(stage).to_contain_text(re.compile(r"running1/.*stalls[1-9]\d*, 1 now"))
        expect(page.locator(".cables .stalled").first).to_be_attached()
    expect(stage).to_contain_text("running0/")


def test_the_waterfall_takes_thousands_of_messages(visit, voice):
    voice.speak("Hi.")
    times = {"credit_us": 100, "compute_us": 400, "wire_us": 200, "queue_us": 300}
    edge = {"from": "talker", "to": "decoder", "bytes": 10, "kind": "frames"} | times
    trace = [{"ph": "X", "ts": 1000 * seq, "dur": 1000, "args": edge | {"seq": seq}} for seq in range(20_000)]
    page = visit(voice)
    page.route("**/v1/traces/*", lambda route: route.fulfill(json={"traceEvents": trace}))
    page.locator("#requests button").first.click()
    expect(page.locator(".lane")).to_have_count(1)
    expect(page.locator(".lane")).to_contain_text("20,000 messages, 200 kB")
    assert page.locator("#waterfall *").count() < 100

    for key in ["Home", "ArrowRight", *"+" * 13]:
        page.locator(".lane svg").press(key)
    expect(page.locator(".readout")).to_contain_text(re.compile("#1frames.*credit 100 µs.*queue 300 µs"))
    # The chosen message is now in the middle, with its phases in order and to scale.
    starts = "paths => paths.map((path) => +path.getAttribute('d').split('M').at(-2).split(' ')[0])"
    [credit, compute, wire, queue] = [page.locator(f"path.{name[:-3]}").evaluate_all(starts)[0] for name in times]
    assert np.allclose(np.diff([credit, compute, wire, queue]) / (compute - credit), [1, 4, 2], rtol=0.01)


def test_the_key_is_asked_for_and_stays_in_its_tab(visit, guarded, voice, recording):
    page = visit(guarded, 401)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("refused")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("Ready")
    page.reload()
    say(page, voice, recording, "Hello there.")
    expect(page.locator(".spoken")).to_contain_text(re.compile("hello", re.I))
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    expect(visit(guarded, 401).get_by_label("API key")).to_be_visible()


def test_only_an_allowed_origin_reaches_the_server_and_none_frames_it(browser, voice, guarded, friend):
    attempts = """async ([url, key]) => {
      const body = JSON.stringify({ messages: [{ role: "user", content: "Hi" }], max_tokens: 1 });
      const chat = (options) =>
        fetch(`${url}/v1/chat/completions`, { method: "POST", body, ...options }).then(({ ok }) => ok, () => false);
      const opens = (path) => new Promise((resolve) => {
        const socket = new WebSocket(url.replace("http", "ws") + path, ["realtime", `openai-insecure-api-key.${key}`]);
        [socket.onopen, socket.onerror] = [() => resolve(true), () => resolve(false)];
      });
      // A browser sends this one without asking first, and only hides the answer.
      await chat({ mode: "no-cors" });
      const headers = { "content-type": "application/json", authorization: `Bearer ${key}` };
      return Promise.all([chat({ headers }), opens("/v1/realtime"), opens("/v1/audio/speech/stream")]);
    }"""

    def requests():
        return [request["id"] for request in voice.json("/v1/traces")["data"]]

    with other_site() as stranger, browser.new_page() as page:
        page.goto(stranger)
        before = requests()
        for server in (voice, guarded):
            assert page.evaluate(attempts, [server.url, KEY]) == [False] * 3
        assert requests() == before
        page.goto(friend)
        assert page.evaluate(attempts, [guarded.url, KEY]) == [True] * 3
        page.set_content(f'<iframe src="{guarded.url}"></iframe>')
        expect(page.frame_locator("iframe").locator("body")).to_contain_text("origin_not_allowed")
