//! PNG, JPEG and WebP.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageReader};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Frames, check_area};

/// Turned as its EXIF says. Transparency is dropped.
pub fn image(bytes: &[u8]) -> Result<Frames> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let mut decoder = reader.into_decoder().context("is no PNG, JPEG or WebP image")?;
    let (width, height) = decoder.dimensions();
    check_area(width.into(), height.into())?;
    ensure!(!is_cut_jpeg(bytes), "is a damaged image: it ends early");
    let orientation = decoder.orientation().context("is a damaged image")?;
    let mut image = DynamicImage::from_decoder(decoder).context("is a damaged image")?;
    image.apply_orientation(orientation);
    Ok(Frames { count: 1, height: image.height(), width: image.width(), pixels: image.into_rgb8().into_raw() })
}

/// `image` paints what is missing grey. A strict decoder tells, but it also refuses quirks that do no harm.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let strict = DecoderOptions::default().set_strict_mode(true).set_max_width(usize::MAX).set_max_height(usize::MAX);
    bytes.starts_with(b"\xff\xd8")
        && !bytes.ends_with(b"\xff\xd9")
        && JpegDecoder::new_with_options(Cursor::new(bytes), strict)
            .decode()
            .is_err_and(|error| error.is_recoverable_eof())
}
