//! Turns a conversation into rows: the template's tokens, with each placeholder widened to its media.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::Result;
use plane::{Content, Fault, Job, Media, Part, Turn};
use serde_json::{Value, json};

use super::backbone::Position;
use super::config::{Config, ThinkerConfig};
use super::tracks::{Grid, Tracks};
use crate::chat::{self, ChatFormat, Template, TokenIds, byte_level_tokenizer, made_up_tokenizer};

/// How Qwen2's tokenizer splits text.
const PIECES: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const MADE_UP_TEMPLATE: &str = "\
    {% for tool in tools or [] %}<tool_call>{{ tool | tojson }}{% endfor %}\
    {% for turn in messages %}<start>{{ turn.role }}{{ '\\n' }}\
    {% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}\
    {% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'audio' %}<hear><audio></hear>\
    {% else %}<see><{{ part.type }}></see>{% endif %}\
    {% endfor %}{% endif %}<end>{{ '\\n' }}{% endfor %}<start>assistant{{ '\\n' }}";

pub fn load_format(config: &Config, folder: &Path, context: usize, made_up: bool) -> Result<ChatFormat> {
    let (thinker, vocabulary) = (&config.thinker_config, config.thinker_config.text_config.vocab_size as usize);
    let named = [
        ("<start>", config.im_start_token_id),
        ("<end>", config.im_end_token_id),
        ("user", config.user_token_id),
        ("assistant", config.assistant_token_id),
        ("<hear>", thinker.audio_start_token_id),
        ("</hear>", thinker.audio_end_token_id),
        ("<see>", thinker.vision_start_token_id),
        ("</see>", thinker.vision_end_token_id),
        ("<audio>", thinker.audio_token_id),
        ("<image>", thinker.image_token_id),
        ("<video>", thinker.video_token_id),
    ];
    let parts = match made_up && !folder.join("vocab.json").exists() {
        true => (made_up_tokenizer(vocabulary, &named)?, Template::new(MADE_UP_TEMPLATE, Default::default())?),
        false => (byte_level_tokenizer(folder, PIECES)?, Template::load(folder)?),
    };
    ChatFormat::new(folder, parts, Some(TokenIds::One(config.im_end_token_id)), vocabulary, context)
}

/// Its top bit is set, so it is no token's id.
pub fn key_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() | 1 << 63
}

#[derive(Clone, Copy)]
pub struct Row {
    pub id: u32,
    pub key: u64,
    pub media: Option<MediaRow>,
}

#[derive(Clone, Copy)]
pub struct MediaRow {
    /// Its index among all the rows that the encoder sends.
    pub source: i64,
    /// From the start of its part.
    offset: Position,
    /// Whether its part is a video with its sound.
    pub woven: bool,
}

impl Row {
    fn token(id: u32) -> Self {
        Self { id, key: id.into(), media: None }
    }
}

pub fn rows(config: &Config, format: &ChatFormat, job: &Job) -> Result<Vec<Row>, Fault> {
    let (thinker, parts) = (&config.thinker_config, chat::turns(job)?.iter().flat_map(Turn::media).collect::<Vec<_>>());
    let (tokens, tracks) = (format.encode(job, content)?, Tracks::measure(config, &parts)?);
    let is_placeholder =
        |id: &u32| [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id].contains(id);
    if !tokens.iter().copied().filter(is_placeholder).eq(parts.iter().map(|part| placeholder(thinker, part))) {
        return Err(Fault::invalid("messages", "must not have the model's placeholders for media in its text"));
    }
    let media_rows = tracks.iter().flat_map(Tracks::lengths).sum::<i64>() as usize;
    format.check_length(tokens.len() - parts.len() + media_rows)?;
    let (mut rows, mut parts, mut source) = (Vec::new(), parts.into_iter().zip(tracks), 0);
    for id in tokens {
        match is_placeholder(&id).then(|| parts.next()).flatten() {
            Some((part, tracks)) => {
                rows.extend(widen(thinker, part, tracks, source));
                source += tracks.lengths().sum::<i64>();
            }
            None => rows.push(Row::token(id)),
        }
    }
    Ok(rows)
}

fn placeholder(thinker: &ThinkerConfig, part: &Media) -> u32 {
    match type_name(part) {
        "audio" => thinker.audio_token_id,
        "image" => thinker.image_token_id,
        _ => thinker.video_token_id,
    }
}

fn type_name(part: &Media) -> &'static str {
    part.picture.map_or("audio", |picture| if picture.frames_per_second.is_some() { "video" } else { "image" })
}

fn content(turn: &Turn) -> Value {
    let part = |part: &Part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Media(media) => json!({"type": type_name(media)}),
    };
    match &turn.content {
        Content::Text(text) => text.as_str().into(),
        Content::Parts(parts) => parts.iter().map(part).collect(),
    }
}

/// A video's sound is woven between its frames, by time.
fn widen(thinker: &ThinkerConfig, part: &Media, Tracks { grid, clip }: Tracks, source: i64) -> Vec<Row> {
    let shape = grid.map(|grid| (grid.steps, grid.height, grid.width, grid.step_seconds.map(f32::to_bits)));
    let (key, placeholder) = (key_of((part.digest, shape, clip)), placeholder(thinker, part));
    let seen = grid.into_iter().flat_map(|grid @ Grid { height, width, step_seconds, .. }| {
        (0..grid.tokens()).map(move |at| {
            let time = (at / (height * width)) as f32 * step_seconds.unwrap_or(0.0) * thinker.position_id_per_seconds;
            (placeholder, [time, (at / width % height) as f32, (at % width) as f32])
        })
    });
    let heard = (0..clip.map_or(0, |clip| clip.tokens())).map(|at| (thinker.audio_token_id, [at as f32; 3]));
    let woven = grid.is_some() && clip.is_some();
    let row = |(source, (id, offset))| Row { id, key, media: Some(MediaRow { source, offset, woven }) };
    let mut rows: Vec<_> = (source..).zip(seen.chain(heard)).map(row).collect();
    if woven {
        let time = |row: &Row| row.media.map_or(0.0, |media| media.offset[0]);
        rows.sort_by(|a, b| time(a).total_cmp(&time(b)));
        rows.insert(0, Row::token(thinker.audio_start_token_id));
        rows.push(Row::token(thinker.audio_end_token_id));
    }
    rows
}

/// The positions of a sequence: those of its prompt, and then one step along every axis for each row.
#[derive(Default)]
pub struct Positions {
    pub prompt: Vec<Position>,
    next: f32,
}

impl Positions {
    pub fn new(prompt: Vec<Position>) -> Self {
        Self { next: prompt.as_flattened().iter().fold(0.0, |next, &at| f32::max(next, at + 1.0)), prompt }
    }

    /// A token follows the furthest axis of the row before it, and a part's rows count from where the part starts.
    pub fn of(rows: &[Row]) -> Self {
        let (mut next, mut start) = (0.0, 0.0);
        let place = |row: &Row| {
            let position = row.media.map_or([next; 3], |media| media.offset.map(|offset| start + offset));
            next = position.into_iter().fold(0.0, f32::max) + 1.0;
            start = if row.media.is_some() { start } else { next };
            position
        };
        Self::new(rows.iter().map(place).collect())
    }

    pub fn at(&self, row: usize) -> Position {
        self.prompt.get(row).copied().unwrap_or_else(|| [self.next + (row - self.prompt.len()) as f32; 3])
    }
}
