"""Times a failover, the cost of tracing, scaling, and what one gateway carries."""

import argparse
import contextlib
import os
import signal
import statistics
import time
from pathlib import Path

from serving import ROOT, Server, serve

STAND_IN = ROOT / "benches/stand-in"
STORY = "The road winds on through fields of barley and into the hills. " * 64
STEP_MS = 20


def pause(server: Server, stage: str, audio_format: str, heard_seconds: int) -> float:
    """The longest wait for audio, for a client that reads as fast as it can, once the stage's replica is killed."""
    server.command("scale", f"{stage}=2")
    while sum(row["stage"] == stage for row in server.stages()) < 2:
        time.sleep(0.1)
    bytes_a_second = {"pcm": 48_000, "mp3": 12_000}[audio_format]
    with server.open("/v1/audio/speech", {"input": STORY, "response_format": audio_format}) as response:
        response.read(heard_seconds * bytes_a_second)
        os.kill(next(row["pid"] for row in server.stages() if row["stage"] == stage and row["running"]), signal.SIGKILL)
        # More than all the windows hold, so that the new route's audio is among it.
        waits, left = [], 30 * bytes_a_second
        while left > 0:
            start = time.perf_counter()
            left -= len(response.read1()) or left
            waits.append(time.perf_counter() - start)
    return max(waits)


def failover() -> None:
    stages = ["talker", "decoder", "materializer"]
    print("| Pause at a failover, ms |", " | ".join(stages), "|\n|---|---|---|---|")
    with serve("--config", ROOT / "configs/speech.toml") as server:
        for audio_format, heard in [("pcm", 5), ("pcm", 120), ("mp3", 5), ("mp3", 120)]:
            pauses = []
            for stage in stages:
                pauses.append(f"{1e3 * pause(server, stage, audio_format, heard):.0f}")
                server.command("scale", f"{stage}=1")
            print(f"| {audio_format}, {heard} s into the reply |", " | ".join(pauses), "|", flush=True)


def processor_seconds(pid: int) -> float:
    """Of all its threads."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def tracing() -> None:
    prompts, costs = [f"Tell me about the number {number}." for number in range(8)], []
    with contextlib.ExitStack() as stack:
        seed = "--set=talker.sampling.seed=1"
        off, on = (stack.enter_context(serve(seed, f"--set=keep_traces={keep}")) for keep in (0, 1024))
        for turn in range(12):
            order = (off, on) if turn % 2 else (on, off)
            rates = {server.url: server.bench("voice", prompts, 4, 32)["audio_seconds_per_second"] for server in order}
            costs.append(100 * (1 - rates[on.url] / rates[off.url]))
    low, _, high = statistics.quantiles(costs, n=4)
    print(
        f"Tracing costs {statistics.median(costs):.1f}% of spoken chat's throughput (quartiles {low:.1f}, {high:.1f})"
    )


def scaling() -> None:
    print(f"| Replicas of a stand-in that sleeps {STEP_MS} ms a chunk | Chunks a second | Times one |\n|---|---|---|")
    room = [f"--set={stage}.max_requests=128" for stage in ("talker", "materializer")]
    with serve(STAND_IN, f"--set=decoder.options.step_ms={STEP_MS}", *room) as server:
        rates = []
        for replicas in (1, 2, 4, 8, 16):
            server.command("scale", f"decoder={replicas}")
            rates.append(
                server.bench("speech", ["x" * 25] * 12 * replicas, 3 * replicas)["audio_seconds_per_second"] / 0.08
            )
            print(f"| {replicas} | {rates[-1]:.0f} | {rates[-1] / rates[0]:.1f} |", flush=True)


def gateway() -> None:
    clients, chunks = 32, 2000
    for keep in (1024, 0):
        with serve(STAND_IN, f"--set=keep_traces={keep}") as server:
            before = processor_seconds(server.pid)
            rate = server.bench("speech", ["x" * chunks] * 2 * clients, clients)["audio_seconds_per_second"] / 0.08
            alone = 2 * clients * chunks / (processor_seconds(server.pid) - before)
        print(f"keep_traces={keep}: {rate:.0f} chunks of 80 ms a second; {alone:.0f} for a second of the gateway's CPU")


def main() -> None:
    parts = {part.__name__: part for part in (failover, tracing, scaling, gateway)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()
        print()


if __name__ == "__main__":
    main()
