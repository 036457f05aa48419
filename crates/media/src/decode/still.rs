//! PNG, JPEG and WebP.

use std::io::Cursor;

use anyhow::{Context, Result};
use image::{DynamicImage, ImageDecoder, ImageReader};

use super::{Frames, check_area};

/// Turned as its EXIF says. Transparency is dropped.
pub fn image(bytes: &[u8]) -> Result<Frames> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let mut decoder = reader.into_decoder().context("is no PNG, JPEG or WebP image")?;
    let (width, height) = decoder.dimensions();
    check_area(width.into(), height.into())?;
    let orientation = decoder.orientation().context("is a damaged image")?;
    let mut image = DynamicImage::from_decoder(decoder).context("is a damaged image")?;
    image.apply_orientation(orientation);
    Ok(Frames { count: 1, height: image.height(), width: image.width(), pixels: image.into_rgb8().into_raw() })
}
