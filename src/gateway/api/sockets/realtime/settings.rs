//! A session's options, and those of them that one response may override.

use models::whisper::find_language;
use plane::{Fault, Transcription};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::codec::Codec;
use super::request::Request;
use super::{Abilities, Ears, joined};
use crate::gateway::api::Fields;

const MAX_PROMPT_BYTES: usize = 64 << 10;
const MAX_INSTRUCTION_BYTES: usize = 256 << 10;
/// These go into the chat request as they are.
const CHAT_FIELDS: [&str; 5] = ["parallel_tool_calls", "temperature", "seed", "ignore_eos", "stages"];

#[derive(Clone, Copy, Serialize)]
#[serde(tag = "type", rename = "server_vad")]
pub struct Detection {
    pub threshold: f32,
    pub prefix_padding_ms: usize,
    pub silence_duration_ms: usize,
    pub create_response: bool,
    pub interrupt_response: bool,
}

impl Detection {
    const DEFAULT: Self = Self {
        threshold: 0.5,
        prefix_padding_ms: 300,
        silence_duration_ms: 500,
        create_response: true,
        interrupt_response: true,
    };

    fn read(mut fields: Fields) -> Result<Self, Fault> {
        let usual = Self::DEFAULT;
        let silence = match fields.take::<String>("type")?.as_deref() {
            None | Some("server_vad") => fields.within("silence_duration_ms", 0..=10_000)?,
            // No model judges the words, so eagerness is a length of silence. The session's echo says so.
            Some("semantic_vad") => match fields.take::<String>("eagerness")?.as_deref() {
                None | Some("auto" | "medium") => None,
                Some("high") => Some(300),
                Some("low") => Some(1200),
                Some(_) => Err(fields.invalid("eagerness", "must be low, medium, high or auto"))?,
            },
            Some(_) => Err(fields.invalid("type", "must be server_vad or semantic_vad"))?,
        };
        let detection = Self {
            threshold: fields.within("threshold", 0.0..=1.0)?.unwrap_or(usual.threshold),
            prefix_padding_ms: fields.within("prefix_padding_ms", 0..=10_000)?.unwrap_or(usual.prefix_padding_ms),
            silence_duration_ms: silence.unwrap_or(usual.silence_duration_ms),
            create_response: fields.take("create_response")?.unwrap_or(usual.create_response),
            interrupt_response: fields.take("interrupt_response")?.unwrap_or(usual.interrupt_response),
        };
        fields.finish().map(|()| detection)
    }
}

/// How a reply is made.
#[derive(Clone)]
pub struct Options {
    model: String,
    pub instructions: String,
    pub spoken: bool,
    pub codec: Codec,
    voice: String,
    pub speed: f64,
    tools: Vec<Map<String, Value>>,
    tool_choice: Value,
    pub max_tokens: Option<u32>,
    chat_fields: Map<String, Value>,
}

impl Options {
    /// Leaves in `fields` and `audio` what is not about replies.
    pub fn update(&mut self, fields: &mut Fields, audio: &mut Fields) -> Result<(), Fault> {
        match fields.take::<String>("instructions")? {
            Some(text) if text.len() > MAX_INSTRUCTION_BYTES => {
                Err(fields.invalid("instructions", format_args!("must have at most {MAX_INSTRUCTION_BYTES} bytes")))?
            }
            text => set(&mut self.instructions, text),
        }
        if let Some(names) = fields.take::<Vec<String>>("output_modalities")? {
            if names.is_empty() || names.iter().any(|name| name != "text" && name != "audio") {
                return Err(fields.invalid("output_modalities", r#"must be ["audio"] or ["text"]"#));
            }
            self.spoken = names.iter().any(|name| name == "audio");
        }
        if let Some(limit) = fields.take::<Value>("max_output_tokens")? {
            self.max_tokens = limit.as_u64().and_then(|limit| limit.try_into().ok()).filter(|&limit| limit > 0);
            if self.max_tokens.is_none() && limit != "inf" {
                return Err(
                    fields.invalid("max_output_tokens", format_args!("must be at least 1, or inf; got {limit}"))
                );
            }
        }
        set(&mut self.tools, fields.take("tools")?);
        set(&mut self.tool_choice, fields.take("tool_choice")?);
        for name in CHAT_FIELDS {
            self.chat_fields.extend(fields.take(name)?.map(|value| (name.into(), value)));
        }
        let mut output = audio.object("output")?.unwrap_or_default();
        set(&mut self.codec, output.object("format")?.map(Codec::read).transpose()?);
        if let Some(voice) = output.take::<Value>("voice")? {
            let name = voice.get("id").unwrap_or(&voice).as_str();
            self.voice = name.ok_or_else(|| output.invalid("voice", "must be a name"))?.into();
        }
        set(&mut self.speed, output.within("speed", 0.25..=4.0)?);
        output.finish()
    }

    /// A chat request, but for its messages and its limit.
    pub fn chat_body(&self) -> Value {
        // Chat has a level more.
        let nest = |flat: &Map<String, Value>| {
            let mut function = flat.clone();
            json!({"type": function.shift_remove("type").unwrap_or("function".into()), "function": function})
        };
        let choice = self.tool_choice.as_object().map_or_else(|| self.tool_choice.clone(), nest);
        let tools = json!({"tools": self.tools.iter().map(nest).collect::<Vec<_>>(), "tool_choice": choice});
        let audio =
            json!({"format": "pcm", "sample_rate": self.codec.rate(), "voice": self.voice, "speed": self.speed});
        let speech = if self.spoken { json!({"modalities": ["text", "audio"], "audio": audio}) } else { json!({}) };
        joined([json!({"model": self.model}), tools, speech, self.chat_fields.clone().into()])
    }

    /// What both a session and a response show.
    pub fn to_json(&self) -> Value {
        json!({
            "output_modalities": [if self.spoken { "audio" } else { "text" }],
            "max_output_tokens": self.max_tokens.map_or("inf".into(), Value::from),
            "audio": {"output": {"format": self.codec.to_json(), "voice": self.voice, "speed": self.speed}},
        })
    }
}

#[derive(Clone)]
pub struct Settings {
    /// A session of the type `transcription` does not.
    pub replies: bool,
    pub codec: Codec,
    /// Present if the client wants to be told the user's words.
    pub transcription: Option<Transcription>,
    pub detection: Option<Detection>,
    pub options: Options,
}

impl Settings {
    pub fn new(model: String, abilities: Abilities) -> Self {
        let codec = Codec::Pcm(media::PCM_RATE);
        let (instructions, tools, max_tokens, chat_fields) = Default::default();
        let (spoken, voice, speed, tool_choice) = (abilities.speaks, "default".into(), 1.0, json!("auto"));
        let options =
            Options { model, instructions, spoken, codec, voice, speed, tools, tool_choice, max_tokens, chat_fields };
        Self { replies: true, codec, transcription: None, detection: Some(Detection::DEFAULT), options }
    }

    pub fn only_transcribe(&mut self) {
        self.replies = false;
        self.transcription.get_or_insert_default();
    }

    /// `cleared` tells whether a field of `audio.input` was null, which `Fields` takes for absent.
    pub fn update(&mut self, mut fields: Fields, cleared: impl Fn(&str) -> bool) -> Result<(), Fault> {
        match fields.take::<String>("type")?.as_deref() {
            None => {}
            Some("realtime") => self.replies = true,
            Some("transcription") => self.only_transcribe(),
            Some(_) => Err(fields.invalid("type", "must be realtime or transcription"))?,
        }
        set(&mut self.options.model, fields.take("model")?);
        // Every response is traced.
        fields.skip(&["id", "object", "tracing"]);
        fields.allow("truncation", &[json!("auto")])?;
        fields.allow("include", &[json!([])])?;
        let mut audio = fields.object("audio")?.unwrap_or_default();
        self.options.update(&mut fields, &mut audio)?;

        let mut input = audio.object("input")?.unwrap_or_default();
        set(&mut self.codec, input.object("format")?.map(Codec::read).transpose()?);
        let detection = input.object("turn_detection")?.map(Detection::read).transpose()?;
        self.detection = detection.or(self.detection.filter(|_| !cleared("turn_detection")));
        let transcription = input.object("transcription")?.map(read_transcription).transpose()?;
        self.transcription = transcription.or(self.transcription.take().filter(|_| !cleared("transcription")));
        input.finish().and(audio.finish()).and(fields.finish())
    }

    /// Requests that are valid only if these settings are.
    pub fn trials(&self, abilities: Abilities) -> Vec<Request> {
        let transcription = self.transcription.clone().filter(|_| abilities.ears == Ears::Words || !self.replies);
        let chat = self.replies.then(|| Request::chat(&self.options, None, []));
        chat.into_iter().chain(transcription.map(Request::trial_transcription)).collect()
    }

    pub fn to_json(&self, id: &str) -> Value {
        let Options { model, instructions, tools, tool_choice, chat_fields, .. } = &self.options;
        let own = json!({
            "type": if self.replies { "realtime" } else { "transcription" }, "object": "realtime.session", "id": id,
            "model": model, "instructions": instructions, "tools": tools, "tool_choice": tool_choice,
        });
        let mut session = joined([own, self.options.to_json(), chat_fields.clone().into()]);
        let transcription = (self.transcription.as_ref())
            .map(|asked| json!({"model": "whisper-1", "language": asked.language, "prompt": asked.prompt}));
        session["audio"]["input"] =
            json!({"format": self.codec.to_json(), "transcription": transcription, "turn_detection": self.detection});
        session
    }
}

fn read_transcription(mut fields: Fields) -> Result<Transcription, Fault> {
    // Every name means the pipeline's own model.
    fields.take::<String>("model")?;
    let mut text = |name| fields.take::<String>(name).map(|text| text.filter(|text| !text.is_empty()));
    let transcription = Transcription { language: text("language")?, prompt: text("prompt")?, ..Default::default() };
    if let Some(language) = transcription.language.as_ref().filter(|name| find_language(name).is_none()) {
        return Err(fields.invalid("language", format_args!("must be a code such as en, got {language:?}")));
    }
    if transcription.prompt.as_ref().is_some_and(|prompt| prompt.len() > MAX_PROMPT_BYTES) {
        return Err(fields.invalid("prompt", format_args!("must have at most {MAX_PROMPT_BYTES} bytes")));
    }
    fields.finish().map(|()| transcription)
}

fn set<T>(option: &mut T, given: Option<T>) {
    if let Some(given) = given {
        *option = given;
    }
}
