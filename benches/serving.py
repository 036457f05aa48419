"""Starts a server for a benchmark, and runs the program's own commands against it."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PROGRAM = os.environ.get("OMNISTAGE", str(ROOT / "target/release/omnistage"))


@dataclass
class Server:
    url: str
    pid: int
    seconds_to_ready: float

    def command(self, *arguments: str) -> bytes:
        return subprocess.check_output([PROGRAM, *arguments, "--url", self.url])

    def open(self, path: str, body: object = None) -> Any:
        return urllib.request.urlopen(self.url + path, None if body is None else json.dumps(body).encode(), timeout=600)

    def stages(self) -> Any:
        return json.load(self.open("/v1/stages"))["data"]

    def bench(self, workload: str, prompts: list[str], clients: int = 1, max_tokens: int = 64) -> Any:
        """Sends each prompt once."""
        with tempfile.NamedTemporaryFile("w") as file:
            print(*prompts, sep="\n", file=file, flush=True)
            options = {"workload": workload, "prompts": file.name, "clients": clients}
            options |= {"requests": len(prompts), "max-tokens": max_tokens}
            return json.loads(self.command("bench", "--json", *(f"--{key}={value}" for key, value in options.items())))[
                0
            ]


@contextlib.contextmanager
def serve(*arguments: str | Path) -> Iterator[Server]:
    start = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile("a") as output,
        subprocess.Popen([PROGRAM, "serve", "--port", "0", *arguments], stderr=output) as process,
    ):
        try:
            while "ready in" not in (log := Path(output.name).read_text()):
                if process.poll() is not None:
                    raise SystemExit(log)
                time.sleep(0.01)
            yield Server(re.findall(r"listening on (\S+)", log)[0], process.pid, time.perf_counter() - start)
        finally:
            process.terminate()
