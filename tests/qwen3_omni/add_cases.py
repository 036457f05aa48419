"""Adds cases to a Qwen3-Omni reference set: video as a file, sound inside video, several clips, and bf16's error.

    PYTHONPATH=REFERENCE/reference/qwen3_omni python tests/qwen3_omni/add_cases.py SET/model OUT

It builds on that folder's `make.py`, and has its needs, and ffmpeg.
"""

import base64
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import make
import numpy as np
import torch
from safetensors.torch import save_file

Json = dict[str, Any]


def video_part(frames: torch.Tensor, sound: Json | None) -> Json:
    """A lossless MP4."""
    with tempfile.TemporaryDirectory() as folder:
        size = f"{frames.shape[2]}x{frames.shape[1]}"
        command = f"ffmpeg -v error -f rawvideo -pix_fmt rgb24 -s {size} -r {make.VIDEO_FPS} -i -".split()
        if sound:
            Path(folder, "in.wav").write_bytes(base64.b64decode(sound["input_audio"]["data"]))
            command += "-i in.wav -c:a flac -strict -2".split()
        command += "-c:v libx264rgb -qp 0 out.mp4".split()
        subprocess.run(command, input=frames.numpy().tobytes(), cwd=folder, check=True)
        data = base64.b64encode(Path(folder, "out.mp4").read_bytes()).decode()
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}}


class Reference(make.Reference):
    sound: Json | None = None

    def preprocess(self, request: Json, video: torch.Tensor | None) -> Json:
        """Widens the video's placeholder with the processor's own method, which otherwise wants a file to read."""
        if not self.sound:
            return super().preprocess(request, video)
        inputs = super().preprocess(request, video)
        heard = dict(self.processor(text="<|audio_pad|>", **make.decode_parts([make.user([self.sound])])[1]))
        audio_id = self.config.thinker_config.audio_token_id
        woven = self.processor.replace_video_with_audio_token(
            {name: torch.as_tensor(inputs[name]).numpy() for name in ("video_grid_thw", "video_second_per_grid")},
            0,
            {"num_audio_tokens": [list(heard["input_ids"][0]).count(audio_id)]},
            0,
            position_id_per_seconds=self.config.thinker_config.position_id_per_seconds,
        )
        prompt = self.processor.apply_chat_template(request["messages"], add_generation_prompt=True, tokenize=False)
        inputs |= self.processor.tokenizer(prompt.replace("<|video_pad|>", woven), return_tensors="pt")
        return inputs | {
            name: torch.tensor(np.array(heard[name])) for name in ("input_features", "feature_attention_mask")
        }


def solve(reference: Reference, name: str, parts: Callable[[make.Inputs], list[Json]]) -> tuple[Json, make.Result]:
    """Draws inputs until no choice is a near tie."""
    vision = reference.config.thinker_config.vision_config
    case = make.Case(name, lambda x: [make.user(parts(x))], max_tokens=5, max_frames=5)
    for attempt in range(make.MAX_ATTEMPTS):
        inputs = make.Inputs(np.random.default_rng(attempt), vision.patch_size * vision.spatial_merge_size)
        request = case.request(inputs)
        frames = inputs.video(vision.temporal_patch_size + 1) // 64 * 64 if "video" in name else None
        reference.sound = inputs.audio(15_000) if name == "sound_in_video" else None
        options = {"use_audio_in_video": bool(reference.sound)}
        written = reference.run(request, frames, return_audio=False, **options)
        if len(written.tensors["thinker_tokens"]) < case.max_tokens:
            continue
        try:
            result = reference.run(request, frames, **options)
        except make.NoFrames:
            continue
        if result.logit_margin >= make.MIN_LOGIT_MARGIN and result.router_margin >= make.MIN_ROUTER_MARGIN:
            if frames is not None:
                request["messages"][0]["content"][0] = video_part(frames, reference.sound)
                request |= {"video_fps": make.VIDEO_FPS, "video_min_pixels": 1}
                request["use_audio_in_video"] = bool(reference.sound)
            return request, result
    raise make.Unsolved(name)


@torch.no_grad()
def forced_logits(reference: Reference, result: make.Result) -> dict[str, torch.Tensor]:
    """Each head's logits, in the model's present type, when it is fed the result's tokens and codes."""
    thinker, talker, tensors = reference.model.thinker, reference.model.talker, result.tensors
    prompt, codes, predictor = tensors["input_ids"], tensors["codes"].T, talker.code_predictor
    text = thinker(input_ids=torch.cat([prompt, tensors["thinker_tokens"][:-1]])[None]).logits[0, len(prompt) - 1 :]
    tables = [talker.get_input_embeddings(), *predictor.get_input_embeddings()]
    embedded = torch.stack([table(group) for table, group in zip(tables, codes.T, strict=True)], 1)
    said = torch.cat([tensors["trailing_text_hidden"], tensors["tts_pad_embed"].expand(len(codes), -1)])
    feedback = embedded.sum(1) + said[: len(codes)].to(embedded.dtype)
    rows = torch.cat([tensors["talker_prefill_embeds"].to(embedded.dtype), feedback[:-1]])
    hidden = talker.model(inputs_embeds=rows[None]).last_hidden_state[0, -len(codes) :]
    steps = predictor.model(inputs_embeds=torch.cat([hidden[:, None], embedded[:, :-1]], 1)).last_hidden_state
    rest = torch.stack([head(steps[:, 1 + index]) for index, head in enumerate(predictor.lm_head)])
    return {"thinker": text.float(), "talker": talker.codec_head(hidden).float(), "predictor": rest.float()}


def main(model: Path, out: Path) -> None:
    make.quiet()
    out.mkdir(exist_ok=True)
    reference, cases = Reference(model), []
    for name, parts in {
        "several_clips": lambda x: [x.audio(4_321), x.text(), x.audio(17_000), x.audio(1_600)],
        "video_file": lambda x: [{"type": "video"}, x.text()],
        "sound_in_video": lambda x: [{"type": "video"}, x.text()],
    }.items():
        request, result = solve(reference, name, parts)
        save_file({"waveform": result.tensors["waveform"]}, out / f"{name}.safetensors")
        expect = {
            "text": result.text,
            "prompt_tokens": len(result.tensors["input_ids"]),
            "tensors": f"{name}.safetensors",
        }
        cases.append({"name": name, "endpoint": "/v1/chat/completions", "request": request, "expect": expect})
    make.write_json(out / "cases.json", cases)

    request, result = solve(reference, "forced", lambda x: [x.text()])
    exact = forced_logits(reference, result)
    # Loaded anew, since a cast would round the rotary frequencies too.
    reference.model = type(reference.model).from_pretrained(model, dtype=torch.bfloat16, experts_implementation="eager")
    errors = {
        f"{head}_bf16_error": (logits - exact[head]).square().mean().sqrt()
        for head, logits in forced_logits(reference, result).items()
    }
    given = {name: result.tensors[name] for name in ("thinker_tokens", "codes")}
    words = torch.tensor(list(request["messages"][0]["content"][0]["text"].encode()), dtype=torch.uint8)
    save_file(exact | errors | given | {"prompt": words}, out / "forced.safetensors")
    print(json.dumps({name: float(error) for name, error in errors.items()}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
