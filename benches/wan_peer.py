"""diffusers' Wan pipeline with random weights, in the types that its documentation gives."""

import gc
import io
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers
from PIL import Image

# The settings of omnistage's own MP4.
H264 = "-vf scale=out_color_matrix=bt709:out_range=tv -pix_fmt yuv420p -c:v libx264 -preset veryfast -crf 18"


def build(kind: Any, folder: Path, device: str, dtype: Any = torch.float32) -> Any:
    """A part of the pipeline. As in `from_pretrained`, the parameters that it keeps in f32 stay so."""
    with torch.device(device):
        model = kind.from_config(json.loads((folder / "config.json").read_text())).eval()
    for name, parameter in model.named_parameters():
        if not set(name.split(".")) & set(model._keep_in_fp32_modules or []):
            parameter.data = parameter.data.to(dtype)
    return model


class Peer:
    def __init__(self, model: Path, device: str) -> None:
        index = json.loads((model / "model_index.json").read_text())
        with torch.device(device):
            config = transformers.UMT5Config.from_pretrained(model / "text_encoder")
            text_encoder = transformers.UMT5EncoderModel._from_config(config, dtype=torch.bfloat16).eval()
        # As under `--random-weights`, a character is a token.
        letters = tokenizers.models.BPE({chr(code): code - 32 for code in range(32, 127)}, [])
        self.pipeline = diffusers.WanPipeline(
            tokenizer=transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(letters), pad_token="~"
            ),
            text_encoder=text_encoder,
            transformer=build(diffusers.WanTransformer3DModel, model / "transformer", device, torch.bfloat16),
            vae=build(diffusers.AutoencoderKLWan, model / "vae", device),
            scheduler=diffusers.UniPCMultistepScheduler.from_pretrained(model / "scheduler"),
            expand_timesteps=index.get("expand_timesteps", False),
        )
        self.pipeline.set_progress_bar_config(disable=True)
        torch.cuda.empty_cache()

    def generate(self, request: dict[str, Any]) -> tuple[float, float]:
        """The seconds until there is a file, and until the last step ended."""
        start, ends = time.perf_counter(), []

        def note_the_end(_: object, step: int, __: object, tensors: dict[str, Any]) -> dict[str, Any]:
            if step + 1 == request["num_inference_steps"]:
                tensors["latents"].flatten()[0].item()
                ends.append(time.perf_counter())
            return tensors

        video = self.pipeline(**request, output_type="pt", callback_on_step_end=note_the_end).frames[0]
        frames = video.mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()
        if len(frames) == 1:
            Image.fromarray(frames[0]).save(io.BytesIO(), "png")
        else:
            source = f"-f rawvideo -pix_fmt rgb24 -s {request['width']}x{request['height']} -framerate 16 -i pipe:0"
            with tempfile.TemporaryDirectory() as folder:
                command = f"ffmpeg -v error {source} {H264} -movflags +faststart clip.mp4".split()
                subprocess.run(command, input=frames.tobytes(), cwd=folder, check=True)
        return time.perf_counter() - start, ends[0] - start

    def close(self) -> None:
        del self.pipeline
        gc.collect()
        torch.cuda.empty_cache()
