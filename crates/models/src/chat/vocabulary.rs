//! Tokenizers for checkpoints that have no `tokenizer.json`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use crate::files::read_json;

/// From `vocab.json`, `merges.txt` and the added tokens of `tokenizer_config.json`. `pieces` splits text before merging.
pub fn byte_level_tokenizer(folder: &Path, pieces: &str) -> Result<Tokenizer> {
    #[derive(Deserialize)]
    struct Config {
        added_tokens_decoder: BTreeMap<u32, Map<String, Value>>,
    }
    let added = read_json::<Config>(&folder.join("tokenizer_config.json"))?.added_tokens_decoder.into_iter();
    let added = added.map(|(id, token)| token.into_iter().chain([("id".into(), id.into())]).collect::<Map<_, _>>());
    let vocabulary = read_json::<Value>(&folder.join("vocab.json"))?;
    let merges = compute::read_text(&folder.join("merges.txt"))?;
    let merges: Vec<_> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let file = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": {"type": "NFC"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    over_bytes(pieces, file)
        .with_context(|| format!("cannot make a tokenizer of vocab.json and merges.txt in {}", folder.display()))
}

/// Completes a `tokenizer.json` whose model works on the bytes of the text's `pieces`.
pub fn over_bytes(pieces: &str, mut file: Value) -> Result<Tokenizer> {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": pieces}, "behavior": "Isolated", "invert": false});
    file["version"] = "1.0".into();
    file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, bytes]});
    file["decoder"] = bytes;
    parse(&file)
}

/// For random weights. It reads a token for each ASCII character and each of `named`, and writes a word for any other.
pub fn made_up_tokenizer(size: usize, named: &[(&str, u32)]) -> Result<Tokenizer> {
    let mut symbols = (' '..='~').chain(['\n']).map(String::from);
    let token = |id: u32| match named.iter().find(|(_, own)| *own == id) {
        Some(&(name, _)) => (name.into(), id.into()),
        None => (symbols.next().unwrap_or_else(|| format!(" w{id}")), id.into()),
    };
    let model = json!({"type": "BPE", "vocab": (0..size as u32).map(token).collect::<Map<_, _>>(), "merges": [], "unk_token": " "});
    let added = named.iter().map(|(name, id)| {
        json!({"id": id, "content": name, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    parse(
        &json!({"version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "model": model, "decoder": {"type": "Fuse"}}),
    )
}

fn parse(file: &Value) -> Result<Tokenizer> {
    tokenizers::from_str(&file.to_string()).map_err(|error| anyhow!(error))
}
