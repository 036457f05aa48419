"""Bursts of every kind of client, while workers are killed, frozen and retired. Nothing may be wrong, or leak."""

import contextlib
import itertools
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
from harness import Failed, Server, wait_for
from traffic import DROPPED, KINDS, question

SECONDS = float(os.environ.get("OMNISTAGE_SOAK_SECONDS", 15))
SEED = int(os.environ.get("OMNISTAGE_SOAK_SEED", 0))
STAGES = ["encoder", "thinker", "talker", "decoder", "materializer"]
BURST, CORES = 5, 0.5
# The cache and the trace buffer are small, so that they are full early.
SETTINGS = ["stall_seconds=3", "keep_traces=32", "thinker.cache_tokens=1024"]
# What a burst may add to a process that has served one request at a time. The allocator keeps it.
BURST_MB = 128
# No thread is new. A link to either replica of a neighbour is made on first use, and takes three descriptors.
NEW_HANDLES = [0, 2 * 3]


def megabytes(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def handles(process):
    return np.array([process.num_threads(), process.num_fds()])


def cpu_seconds(gateway):
    total = 0
    for process in [gateway, *gateway.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def shuffled_forever(draw, items):
    while True:
        yield from draw.sample(items, len(items))


class Soak:
    def __init__(self, server):
        self.server, self.gateway, self.draw = server, psutil.Process(server.process.pid), random.Random(SEED)
        # One replica of each stage is never struck, so that a leak in it can show.
        self.spared = {stage: psutil.Process(server.stages(stage)[0]["pid"]) for stage in STAGES}
        self.watched = {"gateway": self.gateway} | self.spared
        self.outcomes, self.causes, self.blows = Counter(), Counter(), Counter()
        seeds = range(1 + min(int(SECONDS) // 200, 9))
        self.recordings = [server.speak(question(seed), seed=seed) for seed in seeds]
        self.undisturbed = {(kind, seed): self.ask(kind, seed) for kind in KINDS if kind != DROPPED for seed in seeds}

    def ask(self, kind, seed):
        return KINDS[kind](self.server, seed, self.recordings[seed])

    def judge(self, kind, seed, reply):
        try:
            is_same = reply.result() == self.undisturbed.get((kind, seed))
            assert is_same, f"{kind!r} with seed {seed} ended cleanly, and differs from its undisturbed run"
            self.outcomes[kind, "right"] += 1
        except Failed as failure:
            self.outcomes[kind, "failed"] += 1
            self.causes[f"{kind}: {failure}"] += 1

    def strike(self, replies, blow, delay):
        """Hits a replica that is at work, in the stage that has had the fewest blows."""
        spared = [process.pid for process in self.spared.values()]
        while wait(replies, delay).not_done:
            if rows := [row for row in self.server.stages() if row["running"] and row["pid"] not in spared]:
                victim = min(rows, key=lambda row: sum(self.blows[row["stage"], blow] for blow in signal.Signals))
                os.kill(victim["pid"], blow)
                self.blows[victim["stage"], blow] += 1
                try:
                    return wait_for(lambda pid=victim["pid"]: pid not in [row["pid"] for row in self.server.stages()])
                finally:
                    if blow == signal.SIGSTOP:
                        os.kill(victim["pid"], signal.SIGCONT)

    def run(self):
        """Goes on until every kind has had a turn and the time is up. Returns the memory after each burst."""
        kinds = shuffled_forever(self.draw, list(KINDS))
        blows = shuffled_forever(self.draw, [signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
        start, spent, memory = time.monotonic(), cpu_seconds(self.gateway), []
        with ThreadPoolExecutor(BURST) as pool:
            while time.monotonic() < start + SECONDS or self.outcomes.total() < len(KINDS):
                burst = [(kind, self.draw.randrange(len(self.recordings))) for kind in itertools.islice(kinds, BURST)]
                replies = [pool.submit(self.ask, *request) for request in burst]
                self.strike(replies, next(blows), self.draw.uniform(0.02, 0.4))
                for request, reply in zip(burst, replies, strict=True):
                    self.judge(*request, reply)
                memory.append([megabytes(process) for process in self.watched.values()])
                due = min((cpu_seconds(self.gateway) - spent) / CORES, SECONDS)
                time.sleep(max(0, start + due - time.monotonic()))
        return np.array(memory)

    def settle(self):
        wait_for(lambda: [row["state"] for row in self.server.stages()] == ["ready"] * 2 * len(STAGES), 120)
        self.server.wait_until_idle()
        wait_for(lambda: not self.server.metric("omnistage_open_sockets"))
        return {name: (megabytes(process), handles(process)) for name, process in self.watched.items()}

    def report(self, before, fifths, after):
        print(f"\n{SECONDS:.0f} s, seed {SEED}\n{'':36}right  failed")
        for kind in KINDS:
            print(f"{kind:36}{self.outcomes[kind, 'right']:5}{self.outcomes[kind, 'failed']:8}")
        for cause, count in self.causes.most_common():
            print(f"{count} x {cause}")
        for stage in STAGES:
            blows = [f"{count} {blow.name}" for (struck, blow), count in self.blows.items() if struck == stage]
            moved = self.server.metric("omnistage_failovers_total", stage=stage)
            print(f"{stage}: {', '.join(blows) or 'no blow'}; {moved:.0f} requests moved")
        for name, trend in zip(self.watched, fifths.T, strict=True):
            (warm, idle), (last, now) = before[name], after[name]
            print(f"{name}: {warm:.0f} MB warm, {trend.round(1)} by fifths, {last:.0f} after;", end=" ")
            print(f"threads and descriptors {idle} before, {now} after")


def test_no_reply_is_wrong_or_cut_unseen_and_every_process_returns_to_idle():
    settings = SETTINGS + [f"{stage}.replicas=2" for stage in STAGES]
    with Server(*(f"--set={setting}" for setting in settings)) as server:
        wait_for(lambda: len(server.stages()) == 2 * len(STAGES), 120)
        soak = Soak(server)
        before = soak.settle()
        fifths = np.array([np.median(part, 0) for part in np.array_split(soak.run(), 5)])
        after = soak.settle()
        soak.report(before, fifths, after)

        for name, (warm, idle) in before.items():
            assert after[name][0] < warm + BURST_MB, name
            # A pool lets its threads go after a while.
            wait_for(lambda name=name, idle=idle: (handles(soak.watched[name]) <= idle + NEW_HANDLES).all(), 30)
        # A high-water mark rises now and then, and a leak all the time. A short run is all warm-up.
        assert SECONDS < 600 or (np.diff(fifths, axis=0).min(0) < 1).all()
        failed = sum(soak.outcomes[kind, "failed"] for kind in KINDS if kind != DROPPED)
        assert soak.blows and failed <= soak.outcomes.total() / 20
