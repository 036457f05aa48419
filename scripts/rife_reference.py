"""Write random RIFE weights, and what the module in the vllm-omni package makes of a clip with them.

python scripts/rife_reference.py .../vllm_omni/diffusion/postprocess/rife_interpolator.py REFERENCE/fixtures/rife
"""

import argparse
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    # The module takes only a logger from vllm, which need not be installed.
    sys.modules["vllm.logger"] = mock.Mock()
    module = runpy.run_path(args.module)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = module["Model"]().eval()
    for name, parameter in model.flownet.named_parameters():
        if name.endswith("beta"):
            parameter.data.uniform_(0.5, 1.5)
        elif name.endswith("weight"):
            parameter.data *= 1.5
    interpolator = module["FrameInterpolator"]()
    clip = torch.nn.functional.interpolate(torch.rand(1, 3, 3, 10, 20), size=(3, 48, 112), mode="trilinear")
    cases = {"clip": clip}
    with mock.patch.object(interpolator, "_ensure_model_loaded", return_value=model):
        for exp, scale in [(1, 1.0), (2, 1.0), (1, 0.5), (3, 2.0)]:
            cases[f"exp {exp}, scale {scale}"] = interpolator.interpolate_tensor(clip, exp, scale)[0]
    args.out.mkdir(parents=True, exist_ok=True)
    save_file(model.flownet.state_dict(), args.out / "flownet.safetensors")
    save_file(cases, args.out / "cases.safetensors")


if __name__ == "__main__":
    main()
