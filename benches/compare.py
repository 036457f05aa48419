"""Times omnistage over HTTP beside its peers on this machine's CPU, and prints the table of docs/performance.md.

Each round runs the peer and then omnistage on the same inputs, since a shared machine drifts.
"""

import argparse
import contextlib
import itertools
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_peer
import realtime
import whisper_peer
from huggingface_hub import hf_hub_download
from piper import PiperVoice
from serving import PROGRAM, Server, serve
from transformers import AutoTokenizer

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
DECODE_STEPS = 48
TOPICS = ["bridges", "honey", "tides", "clocks", "glass", "deserts", "violins", "glaciers"]
# Twenty words each.
SENTENCES = [
    "The old lighthouse keeper climbed the narrow stairs every evening and watched "
    "the fishing boats come home across the bay.",
    "After a long and difficult winter the farmers were glad to see the first green shoots rise from the soil.",
    "She opened the heavy wooden door, looked down the empty street, and decided that it was finally time to leave.",
    "Scientists have found that people who sleep well at night remember more of what they learned on the previous day.",
]
QUESTIONS = [
    "How are {} made?",
    "Tell me something surprising about {}.",
    "Why do people like {}?",
    "Explain {} to a child.",
    "What should I know about {}?",
]
# A measure's peer and our figure in one round.
Round = dict[str, tuple[float, float]]


class Comparison:
    def __init__(self, server: Server) -> None:
        self.server, self.tokenizer = server, AutoTokenizer.from_pretrained(llama_peer.MODEL)
        model = llama_peer.load_model()
        self.llama = {clients: llama_peer.Context(model, clients) for clients in (1, 8)}
        self.piper = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
        list(self.piper.synthesize(SENTENCES[0]))
        self.whisper = whisper_peer.load_model()

    def prompt(self, text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    def decode(self, clients: int) -> Round:
        """After a prompt of 129 tokens, which both sides have prefilled before the clock starts."""
        prompts = [f"Write about {topic}." for topic in TOPICS[:clients]]
        prompts = [prompt + " Go" * (129 - len(self.prompt(prompt))) for prompt in prompts]
        self.server.bench("text", prompts, clients, 1)
        theirs = self.llama[clients].tokens_per_second(self.prompt(prompts[0]), DECODE_STEPS)
        ours = self.server.bench("text", prompts, clients, DECODE_STEPS + 1)["decode_tokens_per_second"]["p50"]
        return {f"Decode, {clients} at once, tokens/s": (theirs, ours * clients)}

    def speech(self) -> Round:
        first, seconds, sentences = [], 0.0, SENTENCES + SENTENCES[:1]
        for sentence in sentences:
            start = time.perf_counter()
            (chunk,) = self.piper.synthesize(sentence)
            first.append(time.perf_counter() - start)
            seconds += len(chunk.audio_float_array) / chunk.sample_rate
        ours = self.server.bench("speech", sentences)
        return {
            "First audio of a 20-word sentence, ms": (statistics.median(first) * 1e3, ours["first_audio_ms"]["p50"]),
            "Speech, seconds of audio a second": (seconds / sum(first), ours["audio_seconds_per_second"]),
        }

    def first_sentence(self, question: str) -> str:
        tokens = []
        for token in itertools.islice(self.llama[1].greedy(self.prompt(question)), 64):
            tokens.append(token)
            if token == self.tokenizer.eos_token_id or re.search(r"[.!?\n]", self.tokenizer.decode(token)):
                break
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def spoken_reply(self, topic: str) -> Round:
        questions, first = [question.format(topic) for question in QUESTIONS], []
        for question in questions:
            start = time.perf_counter()
            next(iter(self.piper.synthesize(self.first_sentence(question))))
            first.append(time.perf_counter() - start)
        ours = self.server.bench("voice", questions)["first_audio_ms"]["p50"]
        return {"First audio of a spoken chat reply, ms": (statistics.median(first) * 1e3, ours)}

    def chain(self, wav: bytes) -> float:
        """Each peer is timed alone, since the threads of the one before would spin in its way."""
        steps: list[Callable[[Any], Any]] = [
            partial(whisper_peer.transcribe, self.whisper),
            self.first_sentence,
            lambda sentence: next(iter(self.piper.synthesize(sentence))),
        ]
        value, seconds = wav, 0.0
        for step in steps:
            time.sleep(0.25)
            start = time.perf_counter()
            value = step(value)
            seconds += time.perf_counter() - start
        return seconds

    def listening(self, topic: str) -> Round:
        committed, detected = (
            [question.format(f"{kind} {topic}") for question in QUESTIONS[:3]] for kind in ("old", "new")
        )
        answers = realtime.first_audio(self.server.url, self.chain, committed, detected)
        return whisper_peer.compare(self.whisper, self.server.url) | answers


def hops() -> Round:
    """Against the better of the two peers."""
    theirs = subprocess.check_output([sys.executable, Path(__file__).with_name("peer_hop.py")], text=True, timeout=40)
    ours = subprocess.check_output([PROGRAM, "bench", "hop"], text=True)

    def best(output: str, size: int) -> float:
        return min(map(float, re.findall(rf"\b{size} bytes: (\d+) us", output)))

    sizes = {"4 KiB": 4 << 10, "4 MiB": 4 << 20}
    return {f"One hop of {name}, µs": (best(theirs, size), best(ours, size)) for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, len(TOPICS) + 1))
    rounds = parser.parse_args().rounds
    results = defaultdict(list)
    with serve() as server:
        compare = Comparison(server)
        for topic in TOPICS[:rounds]:
            measures = compare.decode(1) | compare.decode(8) | compare.speech() | compare.spoken_reply(topic)
            measures |= compare.listening(topic)
            # The peers' transports now and then hang, which should not cost the other rows.
            with contextlib.suppress(subprocess.TimeoutExpired):
                measures |= hops()
            for name, pair in measures.items():
                results[name].append(pair)
        for name, times in realtime.interruptions(server.url).items():
            print(f"{name}: median {statistics.median(times):.0f}, worst {max(times):.0f}")
    print("| Measure | Peer | omnistage | Times better | Range over rounds |\n|---|---|---|---|---|")
    for name, pairs in results.items():
        gains = [theirs / ours if name.endswith(("ms", "µs")) else ours / theirs for theirs, ours in pairs]
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        spread = f"{min(gains):.2f} to {max(gains):.2f}"
        print(f"| {name} | {theirs:.4g} | {ours:.4g} | {statistics.median(gains):.2f} | {spread} |")


if __name__ == "__main__":
    main()
