//! One frame as an image file.

use anyhow::{Result, ensure};
use image::codecs::{jpeg::JpegEncoder, png::PngEncoder, webp::WebPEncoder};
use image::{ExtendedColorType::Rgb8, ImageEncoder};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ImageFormat {
    Png,
    /// The quality is from 1 to 100.
    Jpeg {
        quality: u8,
    },
    /// Lossless.
    Webp,
}

impl ImageFormat {
    /// `pixels` is packed RGB.
    pub fn encode(self, width: u32, height: u32, pixels: &[u8]) -> Result<Vec<u8>> {
        let fits = !pixels.is_empty() && pixels.len() as u128 == 3 * u128::from(width) * u128::from(height);
        ensure!(fits, "{} bytes are not one frame of {width}x{height}", pixels.len());
        let mut file = Vec::new();
        match self {
            Self::Png => PngEncoder::new(&mut file).write_image(pixels, width, height, Rgb8),
            Self::Jpeg { quality } => {
                JpegEncoder::new_with_quality(&mut file, quality).write_image(pixels, width, height, Rgb8)
            }
            Self::Webp => WebPEncoder::new_lossless(&mut file).write_image(pixels, width, height, Rgb8),
        }?;
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_decodes_to_the_frame() {
        let pixels: Vec<u8> = (0..16u8).flat_map(|y| (0..32u8).flat_map(move |x| [4 * x, 8 * y, 90])).collect();
        let jpeg = ImageFormat::Jpeg { quality: 95 };
        for (format, name, loss) in [(ImageFormat::Png, "png", 0), (ImageFormat::Webp, "webp", 0), (jpeg, "jpg", 6)] {
            let file = format.encode(32, 16, &pixels).unwrap();
            assert_eq!(image::guess_format(&file).unwrap().extensions_str()[0], name);
            let decoded = image::load_from_memory(&file).unwrap().into_rgb8();
            assert_eq!(decoded.dimensions(), (32, 16));
            assert!(decoded.iter().zip(&pixels).all(|(actual, &expected)| actual.abs_diff(expected) <= loss));
            assert!(format.encode(32, 15, &pixels).is_err());
        }
    }
}
