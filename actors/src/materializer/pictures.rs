//! Frames into the kind of file that a request asks for.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use media::npy::{self, Element};
use media::{ImageFormat, Mp4Encoder};
use models::video::Prepared;
use models::wire::Outgoing;
use plane::{ClipFile, Size};

pub struct Pictures {
    file: ClipFile,
    size: Size,
    frames: u32,
    mp4: Option<Mp4Encoder>,
}

impl Pictures {
    pub fn start(file: ClipFile, size: Size, fps: u32) -> Result<Self> {
        let mp4 = (file == ClipFile::Mp4).then(|| Mp4Encoder::start(size.width, size.height, fps)).transpose()?;
        Ok(Self { file, size, frames: 0, mp4 })
    }

    /// How many it has taken.
    pub fn frames(&self) -> u32 {
        self.frames
    }

    /// Gives the bytes of the file that these frames settle.
    pub fn push(&mut self, video: Prepared) -> Result<Vec<u8>> {
        let Size { width, height, frames } = self.size;
        let pixels = if self.file == ClipFile::NpyF32 { video.into_f32() } else { video.into_uint8() }?;
        let pixels = Outgoing::start(pixels)?.finish()?;
        ensure!(pixels.shape[0] == 1 && pixels.shape[2..4] == [height, width], "got frames of {:?}", pixels.shape);
        let is_first = self.frames == 0;
        self.frames += pixels.shape[1];
        let array = |element| {
            let header = if is_first { npy::header(element, [frames, height, width, 3]) } else { Vec::new() };
            Ok([&header[..], &pixels.data].concat())
        };
        let still = |format: ImageFormat| format.encode(width, height, &pixels.data);
        match self.file {
            ClipFile::Mp4 => self.mp4()?.push_frames(&pixels.data).map(|()| Vec::new()),
            ClipFile::Npy => array(Element::Uint8),
            ClipFile::NpyF32 => array(Element::F32),
            ClipFile::Png => still(ImageFormat::Png),
            ClipFile::Jpeg { quality } => still(ImageFormat::Jpeg { quality }),
            ClipFile::Webp => still(ImageFormat::Webp),
        }
    }

    pub fn narrate(&mut self, (samples, rate): (Vec<f32>, u32)) -> Result<()> {
        self.mp4()?.push_samples(&samples, rate)
    }

    fn mp4(&mut self) -> Result<&mut Mp4Encoder> {
        self.mp4.as_mut().context("the file is no MP4")
    }

    /// The rest of the file.
    pub fn finish(self) -> Result<Option<File>> {
        self.mp4.map(Mp4Encoder::finish).transpose()
    }
}
