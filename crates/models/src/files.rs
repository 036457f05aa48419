//! How a family gets and reads its files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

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

/// Errors name the file and the field.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> {
        let text = std::fs::read_to_string(path)?;
        Ok(serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(
            text.trim_start_matches('\u{feff}'),
        ))?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
