//! Video jobs: requests that run with no client waiting, and their files until they expire.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use actix_web::web;
use plane::Fault;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir, TempPath};
use tokio::task::JoinHandle;

use super::api::unix_time;
use super::{Event, Progress, Reply};
use crate::pipeline::Config;

/// Failed jobs have no file, and must not pile up either. Admission bounds those that run.
const MAX_FINISHED: usize = 1000;

/// Dropping it cancels its request and deletes its file.
pub struct Job {
    pub id: String,
    /// What was known of it from the start.
    pub facts: Value,
    pub created_at: u64,
    pub progress: Progress,
    pub outcome: Option<Outcome>,
    task: JoinHandle<()>,
}

pub struct Outcome {
    /// With its size.
    pub file: Result<(TempPath, u64), Fault>,
    pub at: u64,
    pub expires_at: u64,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
struct Store {
    /// Oldest first.
    jobs: Vec<Job>,
    /// Made for the first job.
    folder: Option<TempDir>,
}

#[derive(Clone)]
pub struct Jobs {
    store: Arc<Mutex<Store>>,
    keep_seconds: u64,
    keep_bytes: u64,
}

impl Jobs {
    pub fn new(config: &Config) -> Self {
        let (keep_seconds, keep_bytes) = (config.video_keep_seconds.get().into(), config.video_keep_bytes.get());
        Self { store: Arc::default(), keep_seconds, keep_bytes }
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().expect("no holder panics")
    }

    pub fn start(&self, id: &str, facts: Value, reply: Reply) -> std::io::Result<()> {
        let mut store = self.store();
        let private = || {
            tempfile::Builder::new().prefix("omnistage-videos-").permissions(Permissions::from_mode(0o700)).tempdir()
        };
        let folder = store.folder.take().map_or_else(private, Ok)?;
        let file = NamedTempFile::new_in(store.folder.insert(folder))?;
        let task = actix::spawn(self.clone().run(id.into(), reply, file));
        let (created_at, progress) = (unix_time(), Progress::default());
        store.jobs.push(Job { id: id.into(), facts, created_at, progress, outcome: None, task });
        Ok(())
    }

    pub fn ids(&self) -> Vec<String> {
        self.store().jobs.iter().map(|job| job.id.clone()).collect()
    }

    pub fn find<T>(&self, id: &str, look: impl FnOnce(&Job) -> T) -> Option<T> {
        self.update(id, |job| look(job))
    }

    fn update<T>(&self, id: &str, change: impl FnOnce(&mut Job) -> T) -> Option<T> {
        self.store().jobs.iter_mut().find(|job| job.id == id).map(change)
    }

    /// Whether there was such a job.
    pub fn remove(&self, id: &str) -> bool {
        self.store().jobs.extract_if(.., |job| job.id == id).count() > 0
    }

    /// Deletes the folder too.
    pub fn clear(&self) {
        *self.store() = Store::default();
    }

    async fn run(self, id: String, reply: Reply, file: NamedTempFile) {
        let (file, at) = (self.record(&id, reply, file).await, unix_time());
        self.update(&id, |job| job.outcome = Some(Outcome { file, at, expires_at: at + self.keep_seconds }));
        self.make_room(&id);
        tokio::time::sleep(Duration::from_secs(self.keep_seconds)).await;
        self.remove(&id);
    }

    async fn record(&self, id: &str, mut reply: Reply, mut file: NamedTempFile) -> Result<(TempPath, u64), Fault> {
        let mut size = 0;
        loop {
            for event in reply.next().await? {
                match event {
                    Event::Progress(progress) => drop(self.update(id, |job| job.progress = progress)),
                    Event::File(bytes) => {
                        size += bytes.len() as u64;
                        let written = web::block(move || file.write_all(&bytes).map(|()| file)).await;
                        file = written.map_err(Fault::internal)?.map_err(Fault::internal)?;
                    }
                    Event::Done(_) => return Ok((file.into_temp_path(), size)),
                    Event::Text(_) | Event::Mark(_) => {}
                }
            }
        }
    }

    /// Drops the oldest finished jobs that are over the limits, but never the one that has just finished.
    fn make_room(&self, latest: &str) {
        let jobs = &mut self.store().jobs;
        let size = |job: &Job| job.outcome.as_ref().map(|outcome| outcome.file.as_ref().map_or(0, |(_, size)| *size));
        let (mut count, mut bytes) = (jobs.iter().filter_map(size).count(), jobs.iter().filter_map(size).sum::<u64>());
        jobs.retain(|job| match size(job) {
            Some(size) if job.id != latest && (count > MAX_FINISHED || bytes > self.keep_bytes) => {
                (count, bytes) = (count - 1, bytes - size);
                false
            }
            _ => true,
        });
    }
}
