//! What each request may hold. `Fields` refuses the rest, even where a handler would read it.

use std::sync::LazyLock;

use media::decode::MAX_FRAMES;
use serde_json::{Value, json};

use super::shape::*;
use crate::gateway::api::{attachments, clip, images, messages, operations, speech, tools, videos};

pub type Declared = LazyLock<Value>;

fn join<'a, const N: usize>(groups: [&[Field<'a>]; N]) -> Value {
    object(groups.concat())
}

fn seed() -> Field<'static> {
    ("seed", integer(), "Seeds every random draw. The default is random.")
}

fn model() -> Field<'static> {
    ("model", text(), "An id of /v1/models, a stage's name, or a stock name such as `tts-1`.")
}

fn sampling() -> Vec<Field<'static>> {
    let count = || integer().with("minimum", 1);
    vec![
        ("max_tokens", count(), "The most tokens, or for a talker frames."),
        ("max_new_tokens", count(), "The same as `max_tokens`."),
        ("max_completion_tokens", count(), "The same as `max_tokens`."),
        ("temperature", within(0.0..=2.0), "0 is greedy."),
        ("top_k", integer().with("minimum", -1), "Draws from this many of the likeliest tokens. 0 and -1 are off."),
        ("top_p", within(0.0..=1.0), "Draws from the likeliest tokens that have this much probability."),
        ("repetition_penalty", within(0.1..=10.0), "Above 1, tokens that have come are less likely."),
        ("presence_penalty", within(-2.0..=2.0), "Taken from the logit of a token that has come."),
        ("frequency_penalty", within(-2.0..=2.0), "Taken from a token's logit for each time that it has come."),
        ("stop", either([text(), list(text()).with("maxItems", 16)]), "Ends the reply before any of these."),
        ("stop_token_ids", list(integer()).with("maxItems", 16), "Ends the reply at any of these tokens."),
        ("ignore_eos", flag(), "Goes on past the model's end token."),
        seed(),
    ]
}

fn route() -> Vec<Field<'static>> {
    let stages = || map(object(sampling()).named("Sampling"));
    let listed = list(join([&sampling(), &ignored(["detokenize"])]).named("ListedSampling"));
    let fields = [
        model(),
        ("stages", stages(), "Overrides the defaults of stages, by name."),
        ("stage_params", stages(), "The same as `stages`."),
        ("stage_sampling", stages(), "The same as `stages`."),
        ("sampling_params_list", listed, "Overrides the defaults of the route's stages, in order."),
    ];
    [&fields[..], &ignored(["user", "metadata", "request_id", "safety_identifier", "prompt_cache_key"])].concat()
}

/// Adds the options of the first stage, and those of the talker as `talker_*`.
fn sampled<const N: usize>(groups: [&[Field]; N]) -> Value {
    let mut shape = join([&groups.concat(), &sampling(), &route()]);
    for (name, own, _) in sampling() {
        let meaning = format!("The talker's `{name}`.");
        shape["properties"][format!("talker_{name}")] = own.with("description", meaning);
    }
    shape
}

fn voice() -> Vec<Field<'static>> {
    let name = || either([text(), record([("id", text())])]);
    vec![
        ("voice", name(), "One of /v1/audio/voices. OpenAI's names give the default."),
        ("speaker", name(), "The same as `voice`."),
        neutral("instructions", [""]),
        neutral("language", ["auto", "Auto", "en", "English"]),
    ]
}

fn sound(format: &'static str, default: &str) -> Vec<Field<'static>> {
    let formats = one_of(["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"]);
    let fields = [
        (format, formats.with("default", default), "`pcm` and `pcm16` are mono, 16-bit and little-endian."),
        ("speed", within(media::Shaper::SPEEDS), "Changes the pace, and not the pitch."),
        ("sample_rate", integer(), "In Hz, one of those that the format takes."),
    ];
    [&fields[..], &voice()].concat()
}

fn picture() -> Vec<Field<'static>> {
    vec![
        ("size", text(), "`WIDTHxHEIGHT` or `auto`. It overrides `width` and `height`."),
        ("width", integer(), "In pixels, a multiple that the model takes."),
        ("height", integer(), "In pixels, a multiple that the model takes."),
        ("negative_prompt", text(), "What guidance leads away from."),
        ("num_inference_steps", within(1..=1000), "The steps of denoising."),
        ("sigmas", list(number()), "Falling noise levels in (0, 1]. They override the step count."),
        ("timesteps", list(number()), "Falling, in (0, 1000], and not shifted. They override `sigmas`."),
        ("flow_shift", within(0.01..=100.0), "Shifts the noise levels."),
        ("guidance_scale", within(0.0..=100.0), "Above 1, the negative prompt is used."),
        ("guidance_scale_2", within(0.0..=100.0), "The scale for a model's second transformer."),
        ("boundary_ratio", within(0.0..=1.0), "Where a model's second transformer takes over."),
        ("preset", one_of(["default", "fast"]), "`fast` takes shortcuts that change the pixels."),
        ("cache_threshold", within(0.0..=1000.0), "Under `fast`, a higher one skips more steps, and 0 skips none."),
        ("max_skipped_steps", integer(), "Under `fast`, the most steps that are skipped."),
        neutral("true_cfg_scale", [1]),
        neutral("num_outputs_per_prompt", [1]),
    ]
}

fn motion() -> Vec<Field<'static>> {
    vec![
        ("num_frames", integer(), "Fitted to the model's rule. It overrides `seconds`."),
        ("seconds", either([number(), text()]), "Times `fps`, it gives the frame count."),
        ("fps", within(1..=clip::MAX_FPS), "The file's frame rate."),
        ("enable_frame_interpolation", flag(), "Adds frames between the model's, with RIFE."),
        ("frame_interpolation_exp", integer(), "The frame rate is doubled this many times."),
        ("frame_interpolation_scale", number(), "The scale at which motion is estimated."),
    ]
}

fn prompted(own: &[Field]) -> Value {
    join([&[("prompt!", text(), "What is to be seen."), seed()], own, &picture(), &route()])
}

fn function(fields: &[Field], beside: &[Field]) -> Value {
    let inside = join([&[("name!", text(), "The function's name.")], fields]);
    join([&[neutral("type", ["function"]), ("function!", inside, "A function.")], beside])
}

fn part() -> Value {
    let source =
        |key, meaning| join([&[(key, text(), meaning), neutral("detail", ["auto", "high"])], &ignored(["format"])]);
    let url = || source("url!", "A `data:` URL, or one on the server's `media_hosts`.");
    let kinds = [
        ("text!", text()),
        ("refusal!", text()),
        ("input_audio!", source("data!", "Base64, or a `data:` URL.")),
        ("audio_url!", url()),
        ("image_url!", url()),
        ("video_url!", url()),
    ];
    let part = |(name, body): (&str, Value)| {
        let kind = ("type!", one_of([name.trim_end_matches('!')]), "The kind of part.");
        join([&[kind, (name, body, "The part itself.")], &ignored(["prompt_cache_breakpoint", "cache_control"])])
    };
    either(kinds.map(part)).named("Part")
}

fn message() -> Value {
    let arguments = [&[("arguments", text(), "A JSON object.")][..], &ignored(["parsed_arguments"])].concat();
    let call = function(&arguments, &[&[("id!", text(), "The call's id.")][..], &ignored(["index"])].concat());
    let fields = [
        ("role!", one_of(["system", "developer", "user", "assistant", "tool"]), "Who speaks."),
        ("content", either([text(), list(part())]), "Only an assistant's message may lack it."),
        ("name", text(), "The speaker's name, for templates that show it."),
        ("tool_calls", list(call), "The calls that an assistant made."),
        ("tool_call_id", text(), "The call that a tool's message answers."),
        ("audio", any(), "An earlier reply's audio. Its `transcript` stands in for `content`."),
        ("refusal", any(), "Stands in for `content`."),
    ];
    join([&fields, &ignored(["annotations", "parsed", "reasoning_content", "discarded_tool_call"])]).named("Message")
}

pub static CHAT: Declared = LazyLock::new(|| {
    let definition = [
        ("description", text(), "Shown to the model."),
        ("parameters", map(any()), "A JSON Schema of the arguments."),
        ("strict", flag(), "A call that breaks `parameters` fails the request."),
    ];
    let woven = ("use_audio_in_video", flag(), "The model hears a video's sound.");
    let usage = ("include_usage", flag(), "Adds a last chunk with the counts.");
    let fields = [
        (
            "messages!",
            list(message()).with("minItems", 1).with("maxItems", messages::MAX_MESSAGES),
            "The conversation.",
        ),
        ("modalities", list(one_of(["text", "audio", "video"])), "The reply is also spoken, filmed, or both."),
        ("audio", object(sound("format", "wav")), "How the reply is spoken."),
        ("video", join([&picture(), &motion()]), "How the reply is filmed."),
        ("stream", flag(), "Gives server-sent events."),
        ("stream_options", object([usage, neutral("include_obfuscation", [false, true])]), "Options of a stream."),
        ("tools", list(function(&definition, &[])).with("maxItems", tools::MAX_TOOLS), "What the model may call."),
        ("tool_choice", either([one_of(["auto", "none", "required"]), function(&[], &[])]), "Whether it must call."),
        ("parallel_tool_calls", flag(), "If false, the reply ends with its first call."),
        ("images", list(text()), "URLs of images for the last message."),
        ("audios", list(text()), "URLs of sounds for the last message."),
        ("videos", list(text()), "URLs of videos for the last message."),
        ("video_fps", within(0.01..=60.0), "The frames that are taken from each second of a video."),
        ("video_max_frames", within(1..=MAX_FRAMES), "The most frames that are taken from a video."),
        ("video_min_pixels", within(attachments::VIDEO_PIXELS), "A frame's least area in the model."),
        ("video_max_pixels", within(attachments::VIDEO_PIXELS), "A frame's largest area in the model."),
        ("mm_processor_kwargs", object([woven.clone()]), "Another place for `use_audio_in_video`."),
        woven,
        neutral("n", [1]),
        neutral("logprobs", [false]),
        neutral("top_logprobs", [0]),
        neutral("logit_bias", [json!({})]),
        neutral("response_format", [json!({"type": "text"})]),
        neutral("functions", [json!([])]),
        neutral("verbosity", ["medium"]),
    ];
    let labels = ignored(["store", "service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options"]);
    sampled([&fields, &voice(), &labels]).named("ChatRequest")
});

pub static SPEECH: Declared = LazyLock::new(|| {
    let fields = [
        ("input!", text().with("maxLength", speech::MAX_CHARACTERS), "The text, which may have `<break>` tags."),
        ("stream_format", one_of(["audio", "sse"]), "The file's bytes, or server-sent events."),
        ("stream", flag(), "If false, the file is held back until its header can have its length."),
    ];
    sampled([&fields, &sound("response_format", "mp3")]).named("SpeechRequest")
});

pub static TRANSCRIPTION: Declared = LazyLock::new(|| {
    let fields = [
        ("file!", binary(), "WAV, MP3, FLAC, Ogg, AAC, MP4 or WebM. The bytes decide the format."),
        model(),
        ("response_format", one_of(["json", "text", "verbose_json", "srt", "vtt"]), "The default is `json`."),
        ("language", text(), "Such as `de` or `german`. By default it is detected."),
        ("prompt", text(), "Text that is taken to come before the recording."),
        ("temperature", within(0.0..=1.0), "0 is greedy."),
        seed(),
        (
            "stream",
            either([flag(), one_of(["true", "false"])]),
            "True gives server-sent events, for `json` and `text`.",
        ),
        neutral("timestamp_granularities", [json!(["segment"]), json!("segment")]),
        neutral("chunking_strategy", ["auto"]),
    ];
    join([&fields, &ignored(["user", "metadata", "request_id"])]).named("TranscriptionRequest")
});

pub static IMAGE: Declared = LazyLock::new(|| {
    let fields = [
        ("n", within(1..=images::MAX_IMAGES), "How many. Each has the next seed."),
        ("output_format", one_of(["png", "jpeg", "jpg", "webp"]), "The default is `png`."),
        ("output_compression", within(0..=100), "JPEG's quality. The other formats take only 100."),
        ("response_format", one_of(["b64_json", "file"]), "`file` gives the bytes of one image."),
        neutral("stream", [false]),
        neutral("quality", ["auto", "standard"]),
        neutral("background", ["auto", "opaque"]),
    ];
    prompted(&fields).named("ImageRequest")
});

pub static VIDEO_JOB: Declared = LazyLock::new(|| {
    prompted(&[vec![neutral("response_format", ["mp4"])], motion()].concat()).named("VideoJobRequest")
});

pub static VIDEO: Declared = LazyLock::new(|| {
    let format = ("response_format", one_of(["mp4", "npy", "npy_f32"]), "An MP4, or frames as `[F,H,W,C]`.");
    prompted(&[vec![format], motion()].concat()).named("VideoRequest")
});

pub static VIDEO_LIST: Declared = LazyLock::new(|| {
    object([
        ("limit", within(0..=videos::MAX_LISTED).with("default", 20), "The most jobs to list."),
        ("order", one_of(["desc", "asc"]), "Newest first, or oldest."),
        ("after", text(), "The id of the job that the page comes after."),
    ])
});

pub static VIDEO_CONTENT: Declared = LazyLock::new(|| object([neutral("variant", ["video"])]));

pub static REALTIME: Declared =
    LazyLock::new(|| object([model(), ("intent", one_of(["transcription"]), "The session only transcribes.")]));

pub static SCALE: Declared =
    LazyLock::new(|| object([("replicas!", within(1..=operations::MAX_REPLICAS), "How many the stage is to have.")]));
