//! An image of 8-bit samples, and its PNG.

use png::{BitDepth, ColorType, Compression, Encoder, EncodingError};

use crate::error::{try_filled, try_with_capacity};
use crate::{Error, Result};

/// The most pixels in one image: 16,384 by 16,384, which with alpha fills a whole record.
pub const MAX_PIXELS: usize = 1 << 28;

/// Room for the chunks around the pixels.
const PNG_OVERHEAD: usize = 1024;

/// Rows of interleaved samples, top to bottom, with no padding.
#[derive(Clone, Debug, PartialEq)]
pub struct Raster {
    pub(super) samples: Vec<u8>,
    height: usize,
    width: usize,
    color: ColorType,
}

impl Raster {
    /// A raster of zeros. One channel is widened to RGB, as the original writers do.
    pub(super) fn blank(height: usize, width: usize, channels: usize) -> Result<Self> {
        let color = match channels {
            1 | 3 => ColorType::Rgb,
            2 => ColorType::GrayscaleAlpha,
            4 => ColorType::Rgba,
            _ => {
                let message = format!("an image has 1 to 4 channels, not {channels}");
                return Err(Error::invalid(message));
            }
        };
        let pixels = height.saturating_mul(width);
        if !(1..=MAX_PIXELS).contains(&pixels) {
            return Err(Error::invalid(format!(
                "an image has 1 to {MAX_PIXELS} pixels, not {height} by {width}"
            )));
        }
        Ok(Self {
            samples: try_filled(0, pixels * color.samples())?,
            height,
            width,
            color,
        })
    }

    /// Height, width and channels.
    pub fn shape(&self) -> [usize; 3] {
        [self.height, self.width, self.color.samples()]
    }

    /// Every sample, row by row.
    pub fn samples(&self) -> &[u8] {
        &self.samples
    }

    /// The image as a PNG file.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        let mut file = try_with_capacity(self.samples.len() + self.height + PNG_OVERHEAD)?;
        self.encode(&mut file)
            .map_err(|error| Error::invalid(format!("cannot encode the image: {error}")))?;
        Ok(file)
    }

    fn encode(&self, file: &mut Vec<u8>) -> std::result::Result<(), EncodingError> {
        let mut encoder = Encoder::new(file, self.width as u32, self.height as u32);
        encoder.set_color(self.color);
        encoder.set_depth(BitDepth::Eight);
        encoder.set_compression(Compression::Fast);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.samples)?;
        writer.finish()
    }
}
