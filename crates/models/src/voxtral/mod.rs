//! Voxtral TTS.

use std::path::Path;

use anyhow::{Result, bail};

use crate::{Actor, Fetch, Host, Spec};

pub(crate) const PIPELINE: &str = "";

pub(crate) fn gather(_source: &dyn Fetch, _folder: &Path, _random_weights: bool) -> Result<()> {
    Ok(())
}

pub(crate) fn load(_actor: Actor, _spec: &Spec, _host: impl Host) -> Result<()> {
    bail!("Voxtral is not supported yet")
}
