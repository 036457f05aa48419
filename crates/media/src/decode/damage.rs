//! How much of a damaged file is lost. ffmpeg skips what it cannot read, and still ends well.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::ffmpeg::{Upload, number};

/// One flipped bit costs an Ogg file a page, which is about a second.
const MAX_LOST_SECONDS: f64 = 2.0;
const MAX_LOST_SHARE: f64 = 0.1;
/// Fewer frames in a row than this may be other bytes that happen to decode.
const MIN_RUN: usize = 8;
/// Matroska rounds its times to a millisecond.
const SLACK: f64 = 0.002;
/// Files that were joined end to end keep their tags, and often a picture, between their frames.
const TAGS: [&[u8; 3]; 3] = [b"ID3", b"TAG", b"APE"];

/// Decodes the sound again, and adds up the gaps between its frames. `decoded` is the seconds that came out.
pub fn check(upload: &Upload, decoded: f64) -> Result<()> {
    let header = upload.probe()?;
    let stream = header.stream("audio").context("has no sound")?;
    let rate = number(&stream["sample_rate"]).context("is damaged")?;
    // These have no times of their own, so a frame's place is measured in bytes.
    let in_bytes = matches!(header.container.as_str(), "mp3" | "aac");
    let entries = if in_bytes { "frame=pkt_pos,pkt_size" } else { "frame=best_effort_timestamp_time,nb_samples" };
    let (mut listing, frames) = upload.list(&["-select_streams", "a:0", "-show_entries", entries])?;
    let frames = frames.map(|(start, size)| start..start + if in_bytes { size } else { size / rate });

    let (mut lost, mut kept, mut end) = (0.0, 0.0, None);
    // What ffmpeg skips in AAC does not move the later places, so that gap shows only before the end of the file.
    let size = upload.file.as_file().metadata()?.len() as f64;
    for run in runs(frames).chain(in_bytes.then_some(size..size)) {
        let is_tag = |&at: &f64| {
            let mut name = [0; 3];
            in_bytes && upload.file.as_file().read_exact_at(&mut name, at as u64).is_ok() && TAGS.contains(&&name)
        };
        lost += end.replace(run.end).filter(|end| !is_tag(end)).map_or(0.0, |end| (run.start - end).max(0.0));
        kept += run.end - run.start;
    }
    listing.finish()?;
    let lost = match in_bytes {
        true => lost / f64::max(kept, 1.0) * decoded,
        false => lost.max(header.promise(stream) - decoded),
    };
    tolerate(lost, decoded, "sound")
}

pub fn tolerate(lost: f64, decoded: f64, part: &str) -> Result<()> {
    ensure!(
        lost <= MAX_LOST_SECONDS.min(MAX_LOST_SHARE * (decoded + lost)),
        "is damaged: about {lost:.1} s of its {part} cannot be decoded. To use the rest, convert it with ffmpeg first"
    );
    Ok(())
}

/// The stretches in which each frame begins where the one before it ends.
fn runs(frames: impl Iterator<Item = Range<f64>>) -> impl Iterator<Item = Range<f64>> {
    let mut frames = frames.peekable();
    let next = move || {
        let (mut run, mut count) = (frames.next()?, 1);
        while let Some(frame) = frames.next_if(|frame| frame.start <= run.end + SLACK) {
            (run.end, count) = (frame.end.max(run.end), count + 1);
        }
        Some((run, count))
    };
    std::iter::from_fn(next).filter_map(|(run, count)| (count >= MIN_RUN).then_some(run))
}
