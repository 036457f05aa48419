"""One-way latency of a tensor between two processes, through the peers' own transport classes.

Their schedulers are left out, and vLLM-Omni's receiver is woken rather than left to poll: both flatter the peers.
"""

import asyncio
import importlib.util
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch

REPEATS = {4 << 10: 300, 4 << 20: 40}
CONNECTORS = "vllm_omni.distributed.omni_connectors"


def skip_package_initializers() -> None:
    """They import vLLM and SGLang, which the transports do not need."""
    specs = filter(None, map(importlib.util.find_spec, ("vllm_omni", "sglang_omni")))
    roots = {spec.name: Path(str(spec.origin)).parent for spec in specs}
    shells = ["vllm_omni", "vllm_omni.entrypoints", "vllm_omni.distributed", "sglang_omni.comm"]
    for name in [*shells, CONNECTORS, f"{CONNECTORS}.utils", f"{CONNECTORS}.connectors"]:
        root, *inner = name.split(".")
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(roots[root].joinpath(*inner))]
    for name in ("vllm", "vllm_omni.config", "vllm_omni.config.yaml_util", "vllm_omni.platforms"):
        sys.modules[name] = MagicMock()
    sys.modules["vllm.outputs"] = MagicMock(CompletionOutput=type("C", (), {}), RequestOutput=type("R", (), {}))


class VllmOmni:
    async def open(self, pipe: Connection, folder: str, _side: str) -> None:
        module = importlib.import_module(f"{CONNECTORS}.connectors.shm_connector")
        self.connector, self.pipe, self.run = module.SharedMemoryConnector({}), pipe, Path(folder).name

    async def send(self, index: int, tensor: torch.Tensor) -> None:
        self.connector.put("0", "1", f"{self.run}_{index}", {"x": tensor})
        self.pipe.send(None)

    async def receive(self, index: int) -> tuple[torch.Tensor, float]:
        self.pipe.recv()
        return self.connector.get("0", "1", f"{self.run}_{index}")[0]["x"], time.perf_counter()


class SglangOmni:
    async def open(self, _pipe: Connection, folder: str, side: str) -> None:
        names = ("comm.stage_io", "comm.data_ref", "proto.messages", "pipeline.control_plane", "relay.shm")
        self.io, self.refs, self.messages, plane, shm = (importlib.import_module(f"sglang_omni.{n}") for n in names)
        self.inbox = plane.PullSocket(f"ipc://{folder}/{side}")
        self.outbox = plane.PushSocket(f"ipc://{folder}/{'b' if side == 'a' else 'a'}")
        self.relay = shm.ShmRelay(side)
        await self.inbox.start()
        await self.outbox.connect()

    async def send(self, index: int, tensor: torch.Tensor) -> None:
        reference, transfers = self.io.serialize_inline_stream_chunk(tensor, None), []
        if reference is None:
            route = {"request_id": "r", "from_stage": "a", "target_stage": "b", "chunk_id": index}
            shm = self.refs.TransportKind.SHM
            written, transfers = await self.io.write_stream_chunk(self.relay, data=tensor, transport=shm, **route)
            reference = written.to_dict()
        await self.outbox.send(self.messages.DataReadyMessage("r", "a", "b", reference, index))
        for transfer in transfers:
            await self.inbox.recv()
            transfer.mark_receiver_done()
            await transfer.wait_for_completion()

    async def receive(self, _index: int) -> tuple[torch.Tensor, float]:
        reference = (await self.inbox.recv()).data_ref
        if self.io.is_inline_stream_chunk_ref(reference):
            return self.io.deserialize_inline_stream_chunk(reference)[0], time.perf_counter()
        reference = self.refs.DataRef.from_dict(reference)
        tensor, _ = await self.io.read_stream_chunk(self.relay, reference)
        arrived = time.perf_counter()
        await self.outbox.send(self.messages.DataAckMessage("r", "b", "a", reference.object_id))
        return tensor, arrived


async def play(peer: Any, pipe: Connection, folder: str, side: str) -> None:
    await peer.open(pipe, folder, side)
    for size, repeats in REPEATS.items():
        tensor, latencies = torch.full((size,), 7, dtype=torch.uint8), []
        for index in range(size, size + repeats):
            if side == "b":
                received, arrived = await peer.receive(index)
                assert received.numel() == size and received[-1] == 7
                pipe.send(arrived)
                continue
            await asyncio.sleep(0.001)
            start = time.perf_counter()
            await peer.send(index, tensor)
            latencies.append(pipe.recv() - start)
        if latencies:
            print(f"{type(peer).__name__} {size} bytes: {statistics.median(latencies) * 1e6:.0f} us", flush=True)


def main() -> None:
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    skip_package_initializers()
    resource_tracker.ensure_running()
    for peer in (VllmOmni(), SglangOmni()):
        with tempfile.TemporaryDirectory() as folder:
            sender, receiver = multiprocessing.Pipe()
            if (child := os.fork()) == 0:
                asyncio.run(play(peer, receiver, folder, "b"))
                os._exit(0)
            asyncio.run(play(peer, sender, folder, "a"))
            os.waitpid(child, 0)


if __name__ == "__main__":
    main()
