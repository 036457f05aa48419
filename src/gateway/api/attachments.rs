//! Fetches and decodes a request's media, on threads that serve nothing else.

use std::io::{ErrorKind, Read};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use bytes::Bytes;
use media::decode::{self, FrameRate, Frames, MAX_FRAMES};
use plane::{Dtype, Fault, Media, Picture, RawTensor};
use reqwest::Url;
use tokio::sync::Semaphore;

use super::Fields;
use super::memory::{Counted, Share};
use crate::pipeline::Config;

const MAX_FETCHED_BYTES: u64 = 64 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DECODED_BYTES: usize = 512 << 20;
pub const VIDEO_PIXELS: RangeInclusive<u32> = 1..=1 << 20;

/// The files that are decoded at once, and the requests that may be decoding or waiting to.
static DECODERS: Semaphore = Semaphore::const_new(8);
static QUEUE: Semaphore = Semaphore::const_new(MAX_QUEUED);
const MAX_QUEUED: usize = 256;

#[derive(Clone, Copy)]
pub enum Kind {
    Sound,
    Image,
    Video,
}

pub struct Attachment {
    pub param: String,
    pub kind: Kind,
    /// A `data:` URL, or else another URL or bare base64.
    pub source: String,
    pub is_url: bool,
}

#[derive(Clone, Copy, Default)]
pub struct VideoOptions {
    frames_per_second: Option<f64>,
    max_frames: Option<u32>,
    min_pixels: Option<u32>,
    max_pixels: Option<u32>,
    with_sound: bool,
}

impl VideoOptions {
    pub fn read(fields: &mut Fields) -> Result<Self, Fault> {
        let mut nested = fields.object("mm_processor_kwargs")?.unwrap_or_default();
        let min_pixels = fields.within("video_min_pixels", VIDEO_PIXELS)?;
        let options = Self {
            frames_per_second: fields.within("video_fps", 0.01..=60.0)?,
            max_frames: fields.within("video_max_frames", 1..=MAX_FRAMES)?,
            min_pixels,
            max_pixels: fields.within("video_max_pixels", min_pixels.unwrap_or(1)..=*VIDEO_PIXELS.end())?,
            with_sound: fields.take("use_audio_in_video")?.or(nested.take("use_audio_in_video")?).unwrap_or(false),
        };
        nested.finish().map(|()| options)
    }
}

/// Each part's description, and the tracks of them all.
pub async fn decode(
    attachments: Vec<Attachment>,
    video: VideoOptions,
    config: &Config,
) -> Result<(Vec<Media>, Vec<RawTensor>), Fault> {
    let _place =
        QUEUE.try_acquire().map_err(|_| Fault::full(format_args!("{MAX_QUEUED} requests have media to decode")))?;
    let (mut parts, mut tracks) = (Vec::new(), Vec::<RawTensor>::new());
    for attachment in attachments {
        let (param, hosts) = (attachment.param.clone(), config.media_hosts.clone());
        let (media, own) = on_decoder(&param, move || attachment.decode(video, &hosts)).await?;
        for track in own {
            let mut share = Share::new(config);
            share.grow(track.data.len())?;
            tracks.push(RawTensor { data: Bytes::from_owner(Counted(track.data, share)), ..track });
        }
        if tracks.iter().map(|track| track.data.len()).sum::<usize>() > MAX_DECODED_BYTES {
            return Err(Fault::invalid(
                &media.param,
                format_args!("takes the request's media over {MAX_DECODED_BYTES} decoded bytes"),
            ));
        }
        parts.push(media);
    }
    Ok((parts, tracks))
}

/// Runs `work` on a thread that may block. Its error is the fault of the field `param`.
pub async fn on_decoder<T: Send + 'static>(
    param: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, Fault> {
    let turn = DECODERS.acquire().await.map_err(Fault::internal)?;
    // The thread keeps the turn, since it runs on if the client leaves.
    let work = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    let blame = |error: anyhow::Error| match error.downcast_ref().map(std::io::Error::kind) {
        // No ffmpeg, or no room for the upload.
        Some(ErrorKind::NotFound | ErrorKind::StorageFull) => Fault::internal(format_args!("`{param}` {error:#}")),
        _ => Fault::invalid(param, format_args!("{error:#}")),
    };
    work.await.map_err(Fault::internal)?.map_err(blame)
}

pub fn sound_track(samples: &[f32]) -> RawTensor {
    let data = Bytes::copy_from_slice(bytemuck::cast_slice(samples));
    RawTensor { dtype: Dtype::F32, shape: vec![samples.len() as u32], data }
}

pub fn digest(tracks: &[RawTensor]) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for track in tracks {
        hasher.update(bytemuck::cast_slice(&track.shape)).update(&track.data);
    }
    bytemuck::pod_read_unaligned(&hasher.finalize().as_bytes()[..8])
}

impl Attachment {
    fn bytes(&self, hosts: &[String]) -> Result<Vec<u8>> {
        let base64 = match self.source.strip_prefix("data:") {
            Some(rest) => rest.split_once(";base64,").context("is a `data:` URL without base64")?.1,
            None if self.is_url => return fetch(&self.source, hosts, FETCH_TIMEOUT),
            None => &self.source,
        };
        let unbroken: Vec<_> = base64.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=').collect();
        BASE64_STANDARD_NO_PAD.decode(unbroken).context("is not base64")
    }

    fn decode(&self, options: VideoOptions, hosts: &[String]) -> Result<(Media, Vec<RawTensor>)> {
        let bytes = self.bytes(hosts)?;
        ensure!(!bytes.is_empty(), "is empty");
        let (frames, sound) = match self.kind {
            Kind::Sound => (None, Some(decode::sound(&bytes, Media::SAMPLE_RATE)?)),
            Kind::Image => (Some((decode::image(&bytes)?, Picture::default())), None),
            Kind::Video => {
                let VideoOptions { frames_per_second, max_frames, min_pixels, max_pixels, with_sound } = options;
                let rate = FrameRate {
                    per_second: frames_per_second.unwrap_or(2.0),
                    max_frames: max_frames.unwrap_or(MAX_FRAMES),
                };
                let (frames, rate, sound) = decode::video(&bytes, rate, with_sound.then_some(Media::SAMPLE_RATE))?;
                (
                    Some((
                        frames,
                        Picture { frames_per_second: Some(rate), min_pixels, max_pixels, ..Picture::default() },
                    )),
                    sound,
                )
            }
        };
        let (mut media, mut tracks) = (Media { param: self.param.clone(), ..Media::default() }, Vec::new());
        if let Some((Frames { count, height, width, pixels }, picture)) = frames {
            media.picture = Some(Picture { frames: count, height, width, ..picture });
            tracks.push(RawTensor { dtype: Dtype::U8, shape: vec![count, height, width, 3], data: pixels.into() });
        }
        if let Some(samples) = sound {
            media.samples = Some(samples.len() as u32);
            tracks.push(sound_track(&samples));
        }
        media.digest = digest(&tracks);
        Ok((media, tracks))
    }
}

fn fetch(url: &str, hosts: &[String], timeout: Duration) -> Result<Vec<u8>> {
    let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("must have a `data:`, http or https URL")?;
    let host = url.host_str().unwrap_or_default();
    // A host that is listed with no port stands for its scheme's own.
    let names = [
        Some(format!("{host}:{}", url.port_or_known_default().unwrap_or(0))),
        url.port().is_none().then(|| host.into()),
    ];
    let allowed = hosts.iter().any(|listed| names.iter().flatten().any(|name| name.eq_ignore_ascii_case(listed)));
    ensure!(allowed, "names {host}, which is not among this server's `media_hosts`; send a `data:` URL");
    // A redirect could lead anywhere.
    let client = reqwest::blocking::Client::builder().redirect(reqwest::redirect::Policy::none()).no_proxy().build()?;
    let problem = || format!("cannot be fetched within the limit of {timeout:?}");
    let response = client.get(url).timeout(timeout).send().with_context(problem)?;
    ensure!(response.status().is_success(), "cannot be fetched: its host answered {}", response.status());
    let mut bytes = Vec::new();
    response.take(MAX_FETCHED_BYTES + 1).read_to_end(&mut bytes).with_context(problem)?;
    ensure!(bytes.len() as u64 <= MAX_FETCHED_BYTES, "is over the limit of {MAX_FETCHED_BYTES} bytes");
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_time_limit_is_for_a_whole_fetch_however_steadily_it_comes() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || -> std::io::Result<()> {
            let (mut stream, _) = listener.accept()?;
            stream.read_exact(&mut [0; 16])?;
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1000\r\n\r\n")?;
            (0..1000).try_for_each(|_| stream.write_all(b"a").map(|()| std::thread::sleep(Duration::from_millis(10))))
        });
        let error = fetch(&format!("http://{host}"), &[host], Duration::from_millis(300)).unwrap_err();
        let error = format!("{error:#}");
        assert!(error.contains("limit of 300ms") && error.contains("timed out"), "{error}");
    }
}
