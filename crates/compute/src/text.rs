//! Reads the text files that come with a model, or that a person wrote.

use std::path::Path;

use anyhow::{Context, Result};

/// Less any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        // UTF-16 with no mark can pass for UTF-8, but for its zeros.
        let text = String::from_utf8(std::fs::read(path)?).ok().filter(|text| !text.contains('\0'));
        text.context("it is not UTF-8 text; save it as UTF-8")
    };
    Ok(read().with_context(|| format!("cannot read {}", path.display()))?.trim_start_matches('\u{feff}').into())
}
