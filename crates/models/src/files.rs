//! How a family gets and reads its files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use compute::read_text;
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

/// A folder, or a repository on the hub.
pub trait Fetch {
    /// The local path of the file `name`, if the source has it.
    fn find(&self, name: &Path) -> Result<Option<PathBuf>>;

    fn require(&self, name: &Path) -> Result<PathBuf> {
        self.find(name)?.with_context(|| format!("{} is missing", name.display()))
    }
}

/// Fetches `{stem}.safetensors`, or its index and shards.
pub fn gather_weights(source: &dyn Fetch, folder: &Path, stem: &str) -> Result<()> {
    source.find(&folder.join(format!("{stem}.safetensors.index.json")))?.map_or_else(
        || source.require(&folder.join(format!("{stem}.safetensors"))).map(drop),
        |index| {
            compute::Checkpoint::shards(&index)?
                .iter()
                .try_for_each(|shard| source.require(&folder.join(shard)).map(drop))
        },
    )
}

/// Errors name the file and the field, and quote where the syntax is wrong.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text)).map_err(|error| {
        let (cause, file) = (error.inner(), path.display());
        let Some(line) = text.lines().nth(cause.line().saturating_sub(1)).filter(|_| cause.is_syntax()) else {
            return anyhow!("cannot read {file}: {error}");
        };
        let found: String =
            line[line.floor_char_boundary(cause.column().saturating_sub(1))..].chars().take(30).collect();
        anyhow!("cannot read {file}: {error}, at `{found}`")
    })
}

pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    tokenizers::from_str(&read_text(path)?).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))
}

pub fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

/// A path in the reference folder. Without it, the test that asks has nothing to check.
#[cfg(test)]
pub fn reference(name: &str) -> Option<PathBuf> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    let path = std::env::var_os("OMNISTAGE_REFERENCE").map_or_else(beside, PathBuf::from).join(name);
    if !path.exists() {
        eprintln!("skipped: {} is missing", path.display());
    }
    path.exists().then_some(path)
}
