"""Show what the `fast` preset gains and loses on a running server, beside the same clip by default."""

import argparse
import io
import json
import time
import urllib.request

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0, 0.05], help="0 is fp8 by itself")
    parser.add_argument("--extra", type=json.loads, default={}, help="further request fields, as JSON")
    args = parser.parse_args()
    print("| Prompt | Threshold | Seconds | Skipped steps | PSNR against the default, dB |\n" + "|---" * 5 + "|")
    for prompt in args.prompts:
        exact = None
        for threshold in [None, *args.thresholds]:
            request = {"prompt": prompt, "seed": 0, "response_format": "npy"} | args.extra
            request |= {} if threshold is None else {"preset": "fast", "cache_threshold": threshold}
            start = time.perf_counter()
            with urllib.request.urlopen(args.url + "/v1/videos/sync", json.dumps(request).encode()) as response:
                file, skipped = response.read(), json.loads(response.headers["x-video"])["skipped_steps"]
            seconds, frames = time.perf_counter() - start, np.load(io.BytesIO(file)).astype(np.float32)
            exact = frames if exact is None else exact
            error = np.square(frames - exact).mean()
            quality = f"{10 * np.log10(255**2 / error):.1f}" if error else "the same"
            name = "default" if threshold is None else threshold
            print(f"| {prompt[:30]} | {name} | {seconds:.1f} | {skipped} | {quality} |", flush=True)


if __name__ == "__main__":
    main()
