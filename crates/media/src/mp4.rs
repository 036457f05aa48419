//! H.264 MP4 through an ffmpeg process, with an optional narration.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::ffmpeg::Ffmpeg;

/// 46 minutes at 24 kHz.
const MAX_NARRATION_BYTES: usize = 256 << 20;
/// Browsers need 4:2:0. They guess the colour matrix from the size unless it is named.
const H264: &str = "-vf scale=out_color_matrix=bt709:out_range=tv -pix_fmt yuv420p -color_range tv -colorspace bt709 \
                    -color_primaries bt709 -color_trc bt709 -c:v libx264 -preset veryfast -crf 18";

/// Encodes frames as they come. Dropping it ends the process and deletes its files.
///
/// Its calls wait for ffmpeg, so it belongs on a thread that nothing urgent shares.
pub struct Mp4Encoder {
    /// Declared first, so that it ends before its folder goes.
    ffmpeg: Ffmpeg,
    folder: TempDir,
    frame_bytes: usize,
    has_frames: bool,
    narration: Option<Narration>,
}

/// Samples wait in a file, so neither track ever waits for the other.
struct Narration {
    spool: File,
    rate: u32,
    room: usize,
}

impl Mp4Encoder {
    pub fn start(width: u32, height: u32, fps: u32) -> Result<Self> {
        ensure!(
            [width, height].iter().all(|&side| side > 0 && side % 2 == 0) && fps > 0,
            "H.264 needs even sides and a frame rate, got {width}x{height} at {fps} fps"
        );
        let folder = TempDir::with_prefix("omnistage-mp4-")?;
        let arguments = format!("-f rawvideo -pix_fmt rgb24 -s {width}x{height} -framerate {fps} -i pipe:0 {H264}");
        let ffmpeg = write_mp4(&folder, &arguments, "silent.mp4")?;
        Ok(Self {
            ffmpeg,
            folder,
            frame_bytes: 3 * width as usize * height as usize,
            has_frames: false,
            narration: None,
        })
    }

    /// Whole frames of packed RGB.
    pub fn push_frames(&mut self, pixels: &[u8]) -> Result<()> {
        ensure!(pixels.len().is_multiple_of(self.frame_bytes), "{} bytes are not whole frames", pixels.len());
        self.has_frames |= !pixels.is_empty();
        self.ffmpeg.write(pixels)
    }

    /// Mono samples of the narration. They may come before, between or after the frames.
    pub fn push_samples(&mut self, samples: &[f32], rate: u32) -> Result<()> {
        if samples.is_empty() {
            return Ok(());
        }
        let narration = match &mut self.narration {
            Some(narration) => narration,
            empty => {
                let spool = File::create(self.folder.path().join("narration"))?;
                empty.insert(Narration { spool, rate, room: MAX_NARRATION_BYTES })
            }
        };
        ensure!(rate == narration.rate, "the narration changed from {} Hz to {rate} Hz", narration.rate);
        let bytes: Vec<u8> = samples.iter().flat_map(|sample| sample.to_le_bytes()).collect();
        ensure!(bytes.len() <= narration.room, "the narration is over its limit of {} MiB", MAX_NARRATION_BYTES >> 20);
        narration.room -= bytes.len();
        narration.spool.write_all(&bytes).context("cannot spool the narration")
    }

    /// The whole MP4, with its index in front, as an open file that has no name. Neither track is cut to the other.
    pub fn finish(mut self) -> Result<File> {
        ensure!(self.has_frames, "a video needs at least one frame");
        self.ffmpeg.finish()?;
        let mut name = "silent.mp4";
        if let Some(Narration { rate, .. }) = self.narration {
            let arguments = format!("-i {name} -f f32le -ar {rate} -ac 1 -i narration -c:v copy -c:a aac");
            name = "narrated.mp4";
            write_mp4(&self.folder, &arguments, name)?.finish()?;
        }
        Ok(File::open(self.folder.path().join(name))?)
    }
}

fn write_mp4(folder: &TempDir, arguments: &str, name: &str) -> Result<Ffmpeg> {
    Ffmpeg::start("ffmpeg", folder.path(), &format!("{arguments} -movflags +faststart {name}"))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};
    use std::path::Path;
    use std::process::Command;

    use super::*;

    const COLOUR: [u8; 3] = [200, 60, 30];

    fn frames(count: usize) -> Vec<u8> {
        COLOUR.repeat(64 * 48 * count)
    }

    fn encoder() -> Mp4Encoder {
        Mp4Encoder::start(64, 48, 8).unwrap()
    }

    /// Runs a command with the file as a pipe would give it, from its start.
    fn read_with(command: &str, mut file: &File) -> Vec<u8> {
        file.rewind().unwrap();
        let words: Vec<_> = command.split(' ').collect();
        let output = Command::new(words[0]).args(&words[1..]).stdin(file.try_clone().unwrap()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    fn probe(file: &File, entries: &str) -> String {
        let command = format!("ffprobe -v error -of csv=p=0 -show_entries stream={entries} pipe:0");
        String::from_utf8(read_with(&command, file)).unwrap()
    }

    #[test]
    fn frames_in_chunks_become_a_file_that_plays_as_it_downloads() {
        let mut encoder = encoder();
        [1, 4, 4].into_iter().for_each(|count| encoder.push_frames(&frames(count)).unwrap());
        let (mut file, mut bytes) = (encoder.finish().unwrap(), Vec::new());
        file.read_to_end(&mut bytes).unwrap();
        let place = |name: &[u8]| bytes.windows(4).position(|window| window == name).unwrap();
        assert!(place(b"moov") < place(b"mdat"));
        assert_eq!(
            probe(&file, "codec_name,width,height,pix_fmt,r_frame_rate,nb_frames"),
            "h264,64,48,yuv420p,8/1,9\n"
        );
        let decoded = read_with("ffmpeg -v error -i pipe:0 -f rawvideo -pix_fmt rgb24 pipe:1", &file);
        assert_eq!(decoded.len(), frames(9).len());
        assert!(decoded.iter().zip(frames(9)).all(|(actual, expected)| actual.abs_diff(expected) <= 3));
    }

    #[test]
    fn a_narration_is_kept_whole_whether_it_comes_before_or_after_the_frames() {
        let second: Vec<f32> = (0..24_000).map(|index| (index as f32 * 0.1).sin() * 0.5).collect();
        for seconds_before in [0, 1, 2] {
            let mut encoder = encoder();
            (0..seconds_before).for_each(|_| encoder.push_samples(&second, 24_000).unwrap());
            encoder.push_frames(&frames(8)).unwrap();
            (seconds_before..2).for_each(|_| encoder.push_samples(&second, 24_000).unwrap());
            assert_eq!(probe(&encoder.finish().unwrap(), "codec_name,duration"), "h264,1.000000\naac,2.000000\n");
        }
    }

    #[test]
    fn bad_input_is_refused() {
        assert!(Mp4Encoder::start(63, 48, 8).is_err() && Mp4Encoder::start(64, 48, 0).is_err());
        let mut encoder = encoder();
        encoder.push_samples(&[0.0], 24_000).unwrap();
        assert!(encoder.push_frames(&[0; 5]).is_err() && encoder.push_samples(&[0.0], 16_000).is_err());
        encoder.narration.as_mut().unwrap().room = 7;
        assert!(encoder.push_samples(&[0.0; 2], 24_000).unwrap_err().to_string().contains("limit"));
        assert!(encoder.finish().unwrap_err().to_string().contains("one frame"));
    }

    #[test]
    fn dropping_it_ends_the_process_and_deletes_its_files() {
        let mut encoder = encoder();
        encoder.push_frames(&frames(1)).unwrap();
        let paths = [Path::new("/proc").join(encoder.ffmpeg.process.id().to_string()), encoder.folder.path().into()];
        assert!(paths.iter().all(|path| path.exists()));
        drop(encoder);
        assert!(!paths.iter().any(|path| path.exists()));
    }

    #[test]
    fn a_missing_failing_or_killed_ffmpeg_is_a_clear_error() {
        let folder = TempDir::new().unwrap();
        let missing = Ffmpeg::start("no-such-ffmpeg", folder.path(), "").err().unwrap();
        assert!(missing.to_string().contains("install it"));
        let failed = write_mp4(&folder, "-i absent.mp4", "out.mp4").unwrap().finish().unwrap_err();
        assert!(failed.to_string().contains("absent.mp4"));
        let mut encoder = encoder();
        encoder.ffmpeg.process.kill().unwrap();
        assert!(encoder.push_frames(&frames(200)).unwrap_err().to_string().contains("SIGKILL"));
        assert!(encoder.finish().is_err());
    }
}
