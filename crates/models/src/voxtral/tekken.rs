//! The Tekken tokenizer: tiktoken's ranked byte strings, after a block of special tokens.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::json;
use tokenizers::Tokenizer;

use crate::chat::{over_bytes, token_ids};
use crate::files::read_json;

const MARKERS: [&str; 4] = ["<s>", "[BEGIN_AUDIO]", "[NEXT_AUDIO_TEXT]", "[REPEAT_AUDIO_TEXT]"];
const MADE_UP_TOKEN_BYTES: usize = 4;

#[derive(Deserialize)]
struct File {
    config: Settings,
    vocab: Vec<Piece>,
    special_tokens: Vec<Special>,
    audio: Audio,
}

#[derive(Deserialize)]
struct Settings {
    pattern: String,
    default_vocab_size: u32,
    default_num_special_tokens: u32,
}

#[derive(Deserialize)]
struct Piece {
    rank: u32,
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    rank: u32,
    token_str: String,
}

#[derive(Deserialize)]
struct Audio {
    voice_num_audio_tokens: BTreeMap<String, i64>,
}

pub struct Tekken {
    /// None for random weights.
    merger: Option<Tokenizer>,
    /// The ids of the text's tokens.
    ids: std::ops::Range<i64>,
    /// The ids of [`MARKERS`].
    pub markers: [i64; 4],
    pub voice_lengths: BTreeMap<String, i64>,
}

impl Tekken {
    pub fn read(path: &Path, vocab_size: i64) -> Result<Self> {
        Self::new(read_json(path)?, vocab_size).with_context(|| format!("cannot use {}", path.display()))
    }

    fn new(file: File, vocab_size: i64) -> Result<Self> {
        let Settings { pattern, default_vocab_size: size, default_num_special_tokens: specials } = file.config;
        ensure!(
            specials < size && i64::from(size) <= vocab_size,
            "`config.default_vocab_size` must be above the special tokens, and at most the model's {vocab_size}"
        );
        let mut markers = [0; 4];
        for (id, name) in markers.iter_mut().zip(MARKERS) {
            let special = file.special_tokens.iter().find(|token| token.token_str == name && token.rank < specials);
            *id = special.with_context(|| format!("`special_tokens` lacks {name}"))?.rank.into();
        }
        let used = file.vocab.iter().filter(|piece| piece.rank < size - specials);
        let decode = |piece: &Piece| {
            let bytes = BASE64_STANDARD.decode(&piece.token_bytes);
            Ok((spell(&bytes.with_context(|| format!("the token of rank {} is not base64", piece.rank))?), piece.rank))
        };
        Ok(Self {
            merger: Some(merger(&pattern, &used.map(decode).collect::<Result<_>>()?)?),
            ids: specials.into()..size.into(),
            markers,
            voice_lengths: file.audio.voice_num_audio_tokens,
        })
    }

    /// It gives about as many tokens as the real one does for English.
    pub fn made_up(vocab_size: i64) -> Self {
        Self { merger: None, ids: 0..vocab_size, markers: [0; 4], voice_lengths: BTreeMap::new() }
    }

    /// The text is taken as it is: the name of a special token is only text.
    pub fn encode(&self, text: &str) -> Result<Vec<i64>> {
        let Some(merger) = &self.merger else {
            let id = |bytes: &[u8]| bytes.iter().fold(0, |id, &byte| (id * 257 + i64::from(byte)) % self.ids.end);
            return Ok(text.as_bytes().chunks(MADE_UP_TOKEN_BYTES).map(id).collect());
        };
        Ok(token_ids(merger, text)?.into_iter().map(|rank| self.ids.start + i64::from(rank)).collect())
    }
}

/// Byte-level BPE writes each byte as a visible character: itself, or the next one from U+0100 up.
fn spell(bytes: &[u8]) -> String {
    let moved = |place: u8| char::from_u32(0x100 + u32::from(place)).expect("these are Latin letters");
    let symbol = |&byte: &u8| match byte {
        0..=0x20 => moved(byte),
        0x7f..=0xa0 => moved(byte - 0x7f + 0x21),
        0xad => moved(0x43),
        _ => char::from(byte),
    };
    bytes.iter().map(symbol).collect()
}

/// tiktoken joins the neighbours whose union has the lowest rank, so every way to halve a token is a merge.
fn merger(pattern: &str, ranks: &HashMap<String, u32>) -> Result<Tokenizer> {
    let mut merges = Vec::new();
    for (token, rank) in ranks {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges.extend(halves.filter_map(|(a, b)| Some(((rank, ranks.get(a)?, ranks.get(b)?), [a, b]))));
    }
    merges.sort_unstable();
    let merges: Vec<_> = merges.into_iter().map(|(_, halves)| halves).collect();
    let model = json!({"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": true});
    over_bytes(pattern, json!({"added_tokens": [], "model": model}))
}
