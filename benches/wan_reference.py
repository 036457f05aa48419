"""Write a random Wan transformer and VAE of a model's size, and what diffusers makes with them in f32 and in bf16."""

import argparse
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file
from wan_peer import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with the config files")
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--latents", type=int, nargs=3, default=[21, 60, 104], help="frames, height and width")
    args = parser.parse_args()
    for file in args.model.rglob("*.json"):
        if not file.name.endswith(".index.json"):
            copy = args.out / file.relative_to(args.model)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    cases = {}
    for part, kind in [("transformer", diffusers.WanTransformer3DModel), ("vae", diffusers.AutoencoderKLWan)]:
        exact, rounded = (
            build(kind, args.model / part, args.device, dtype) for dtype in (torch.float32, torch.bfloat16)
        )
        # Both get values that bf16 holds, so that only the arithmetic differs.
        weights = {name: values.bfloat16() for name, values in exact.state_dict().items()}
        save_file(weights, args.out / part / "diffusion_pytorch_model.safetensors")
        if part == "transformer":
            cases["latents"] = torch.randn(1, exact.config.in_channels, *args.latents).bfloat16().float()
            cases["text"] = torch.randn(80, exact.config.text_dim).bfloat16().float()
        latents = cases["latents"].to(args.device)
        for model, dtype, name in [(exact, torch.float32, "f32"), (rounded, torch.bfloat16, "bf16")]:
            model.load_state_dict(weights)
            if part == "transformer":
                text = torch.nn.functional.pad(cases["text"], (0, 0, 0, 512 - 80))[None].to(args.device, dtype)
                output = model(latents.to(dtype), torch.tensor([500.0], device=args.device), text).sample
            else:
                mean, deviation = (latents.new_tensor(model.config[key]) for key in ("latents_mean", "latents_std"))
                scaled = (latents[:, :, :3].movedim(1, -1) * deviation + mean).movedim(-1, 1)
                output = model.decode(scaled.to(dtype)).sample
            cases[f"{part} {name}"] = output.float().contiguous().cpu()
    save_file(cases, args.out / "cases.safetensors")


if __name__ == "__main__":
    main()
