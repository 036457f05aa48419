"""maturin's build backend, after a check of the tools, and with libtorch from the build's own environment."""

import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import Any

import maturin

TOOLS = {
    "cargo": "Rust 1.95 or later, from rustup",
    os.environ.get("CXX", "c++").split(" ")[0]: "a C++ compiler (on Debian or Ubuntu: apt install g++)",
    "cmake": "cmake (apt install cmake)",
    "make": "make (apt install make)",
}

build_sdist = maturin.build_sdist
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    """torch is asked for here, and not in pyproject.toml, so that a missing tool is reported before that download."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("omnistage runs only on x86-64 Linux.")
    if missing := [f"\n  - {cure}" for tool, cure in TOOLS.items() if not shutil.which(tool)]:
        sys.exit("To build omnistage, install these, and put them on the PATH:" + "".join(missing))
    # torch brings all of CUDA's headers but those of nvidia-cuda-crt.
    return [] if "LIBTORCH" in os.environ else ["torch==2.11.0", "nvidia-cuda-crt==13.0.*"]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> Any:
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        os.environ.setdefault("LIBTORCH", str(Path(torch.origin).parent))
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
