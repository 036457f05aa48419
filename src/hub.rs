//! Finds a model's files, in a folder or on the hub.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};
use models::{Family, Fetch};

/// How the stand-in for a large file begins, in a clone that was made without Git LFS.
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// The values of a variable that the hub's own library takes for true.
const TRUE: [&str; 4] = ["1", "ON", "YES", "TRUE"];

/// `model` is a path, or `OWNER/NAME` on the hub with an optional path inside. Returns where it lies on this machine.
pub fn gather(model: &str, random_weights: bool) -> Result<(Family, PathBuf)> {
    // Stages share models, each is asked for several times at start-up, and a client for the hub is slow to make.
    static FOUND: Mutex<BTreeMap<(String, bool), (Family, PathBuf)>> = Mutex::new(BTreeMap::new());
    let (mut found, key) = (FOUND.lock().expect("no holder panics"), (model.into(), random_weights));
    if !found.contains_key(&key) {
        found.insert(key.clone(), search(model, random_weights)?);
    }
    Ok(found[&key].clone())
}

fn search(model: &str, random_weights: bool) -> Result<(Family, PathBuf)> {
    let local = || {
        let path = std::path::absolute(model)?;
        Family::gather(&Local, &only_voice(&path).unwrap_or(path), random_weights)
    };
    let found = match model.splitn(3, '/').collect::<Vec<_>>()[..] {
        _ if is_local(Path::new(model)) => local(),
        [owner, name, ref entry @ ..] if owner.starts_with(char::is_alphanumeric) => {
            let (repository, entry) =
                (HFClientSync::new()?.model(owner, name), Path::new(entry.first().unwrap_or(&"")));
            let head = hf_hub::resolve_cache_dir().join(format!("models--{owner}--{name}/refs/main"));
            let gather =
                |online| Family::gather(&Hub { repository: &repository, head: &head, online }, entry, random_weights);
            let offline = std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| TRUE.contains(&&*value.to_uppercase()));
            // A model that is in the cache needs no network.
            gather(false).or_else(|error| {
                if offline {
                    return Err(error.context("HF_HUB_OFFLINE is set"));
                }
                let _turn = lock(owner, name);
                gather(false).or_else(|_| gather(true))
            })
        }
        _ => bail!("the model {model:?} is no file or folder, and no hub id of the form OWNER/NAME"),
    };
    found.with_context(|| format!("cannot get the model {model}"))
}

/// Workers start together on one cache, and the hub's client waits only 10 s for another's download.
/// A cache that cannot be written needs no lock.
fn lock(owner: &str, name: &str) -> std::io::Result<File> {
    let folder = hf_hub::resolve_cache_dir().join(".locks");
    std::fs::create_dir_all(&folder)?;
    let file = File::create(folder.join(format!("{owner}--{name}.omnistage")))?;
    file.lock().map(|()| file)
}

/// With random weights, a voice is only its settings.
pub fn is_local(model: &Path) -> bool {
    model.exists() || model.with_added_extension("json").exists()
}

/// A folder that holds one Piper voice stands for it.
fn only_voice(folder: &Path) -> Option<PathBuf> {
    let files = folder.read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    match &files.filter(|file| file.to_string_lossy().ends_with(".onnx.json")).collect::<Vec<_>>()[..] {
        [settings] => Some(settings.with_extension("")),
        _ => None,
    }
}

struct Local;

impl Fetch for Local {
    fn find(&self, name: &Path) -> Result<Option<PathBuf>> {
        let (is_file, mut start) = (name.is_file(), [0; LFS_POINTER.len()]);
        if is_file && File::open(name).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == LFS_POINTER
        {
            bail!("{} is only a Git LFS pointer; run `git lfs pull` in its folder", name.display());
        }
        Ok(is_file.then(|| name.into()))
    }
}

struct Hub<'a> {
    repository: &'a HFRepositorySync<RepoTypeModel>,
    /// The cache's note of its commit. Files of a later one would land in another folder.
    head: &'a Path,
    online: bool,
}

impl Fetch for Hub<'_> {
    fn find(&self, name: &Path) -> Result<Option<PathBuf>> {
        let style =
            ProgressStyle::with_template("{msg:36!} {wide_bar} {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12}")?;
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_message(name.file_name().unwrap_or_default().display().to_string());
        let download = self.repository.download_file().filename(name.to_string_lossy()).local_files_only(!self.online);
        let download =
            download.maybe_revision(std::fs::read_to_string(self.head).ok().map(|commit| commit.trim().to_owned()));
        match download.maybe_progress(self.online.then(|| Progress::new(Bar(bar)))).send() {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot download {}", name.display())),
        }
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) if self.0.is_hidden() => {
                tracing::info!("downloading {} ({})", self.0.message(), indicatif::HumanBytes(*total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => self.0.set_length(*total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.set_position(*bytes_completed)
            }
            ProgressEvent::Download(DownloadEvent::Complete) => self.0.finish(),
            ProgressEvent::Upload(_) => {}
        }
    }
}
