//! Borrowed images, and their conversion to 8-bit samples.

use fearless_simd::dispatch;

use super::Raster;
use crate::array::{Element, Layout};
use crate::runtime::Kernel;
use crate::{Error, Result};

/// How many pixels of a row are converted at a time: their planes stay in the L1 cache.
const RUN: usize = 1024;

/// How many images a raster has room for, down and across.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Images down.
    pub rows: usize,
    /// Images across.
    pub columns: usize,
}

/// Images with the axes image, row, column and channel, in any layout.
///
/// Bytes are taken as they are. Floats are multiplied by 255, clipped and truncated; NaN is 0.
#[derive(Clone, Debug)]
pub struct Batch<'a> {
    bytes: &'a [u8],
    /// Where in `bytes` the element at index zero is.
    origin: usize,
    shape: [usize; 4],
    strides: [isize; 4],
    element: Element<'a>,
}

impl<'a> Batch<'a> {
    /// Views `bytes`, which run from the array's lowest address. Strides are in bytes.
    pub fn new(
        bytes: &'a [u8],
        shape: [usize; 4],
        strides: [isize; 4],
        element: Element<'a>,
    ) -> Result<Self> {
        if !matches!(element, Element::U8 | Element::F32) {
            return Err(Error::invalid("pixels must be uint8 or float32"));
        }
        let layout = Layout::new(&shape, &strides, element.size())?;
        if bytes.len() < layout.span() {
            return Err(Error::invalid("the array's layout does not fit its memory"));
        }
        Ok(Self {
            bytes,
            origin: layout.lead(),
            shape,
            strides,
            element,
        })
    }

    /// How many samples the images have.
    pub fn sample_count(&self) -> usize {
        self.shape.into_iter().fold(1, usize::saturating_mul)
    }

    /// The images side by side, row by row. Cells that are left over hold zeros.
    pub fn tiled(&self, grid: Grid, kernel: Kernel) -> Result<Raster> {
        let [count, height, width, channels] = self.shape;
        if count > grid.rows.saturating_mul(grid.columns) {
            return Err(Error::invalid("the grid has no room for all the images"));
        }
        let mut raster = Raster::blank(
            height.saturating_mul(grid.rows),
            width.saturating_mul(grid.columns),
            channels,
        )?;
        let depth = raster.shape()[2];
        let mut planes = [[0; RUN]; 4];
        for (cell, line) in raster.samples.chunks_mut(width * depth).enumerate() {
            let (y, column) = (cell / grid.columns, cell % grid.columns);
            let image = y / height * grid.columns + column;
            if image >= count {
                continue;
            }
            for (run, pixels) in line.chunks_mut(RUN * depth).enumerate() {
                let start = self.offset([image, y % height, run * RUN]);
                dispatch!(kernel.level, _simd => self.read_pixels(start, &mut planes, pixels));
            }
        }
        Ok(raster)
    }

    fn offset(&self, index: [usize; 3]) -> isize {
        let steps = index.into_iter().zip(self.strides);
        steps.fold(self.origin as isize, |at, (i, by)| at + i as isize * by)
    }

    #[inline(always)]
    fn read_pixels(&self, start: isize, planes: &mut [[u8; RUN]; 4], pixels: &mut [u8]) {
        let (channels, [.., across, inward]) = (self.shape[3], self.strides);
        if channels > 1 && across == inward.wrapping_mul(channels as isize) {
            return self.read_samples(start, inward, pixels);
        }
        let len = pixels.len() / if channels == 1 { 3 } else { channels };
        for (channel, plane) in (0..).zip(&mut planes[..channels]) {
            self.read_samples(start + channel * inward, across, &mut plane[..len]);
        }
        let [a, b, c, d] = &*planes;
        match channels {
            1 => interleave([a, a, a], pixels),
            2 => interleave([a, b], pixels),
            3 => interleave([a, b, c], pixels),
            _ => interleave([a, b, c, d], pixels),
        }
    }

    #[inline(always)]
    fn read_samples(&self, start: isize, stride: isize, samples: &mut [u8]) {
        match self.element {
            Element::U8 => convert(self.bytes, start, stride, samples, |[byte]| byte),
            _ => convert(self.bytes, start, stride, samples, level),
        }
    }
}

#[inline(always)]
fn level(float: [u8; 4]) -> u8 {
    let scaled = f32::from_ne_bytes(float) * 255.0;
    let raised = if scaled > 0.0 { scaled } else { 0.0 };
    let clipped = if raised < 255.0 { raised } else { 255.0 };
    // SAFETY: `clipped` is from 0 to 255, also for NaN. A saturating cast does not vectorise.
    unsafe { clipped.to_int_unchecked::<i32>() as u8 }
}

#[inline(always)]
fn convert<const SIZE: usize>(
    bytes: &[u8],
    start: isize,
    stride: isize,
    samples: &mut [u8],
    to_sample: impl Fn([u8; SIZE]) -> u8,
) {
    let elements_from = |at: isize| bytes[at as usize..].as_chunks::<SIZE>().0;
    if stride == SIZE as isize {
        for (sample, &element) in samples.iter_mut().zip(elements_from(start)) {
            *sample = to_sample(element);
        }
    } else {
        for (i, sample) in (0..).zip(samples) {
            *sample = to_sample(elements_from(start + i * stride)[0]);
        }
    }
}

#[inline(always)]
fn interleave<const CHANNELS: usize>(planes: [&[u8; RUN]; CHANNELS], pixels: &mut [u8]) {
    let pixels = pixels.as_chunks_mut::<CHANNELS>().0;
    for x in 0..pixels.len().min(RUN) {
        pixels[x] = std::array::from_fn(|channel| planes[channel][x]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Grid = Grid {
        rows: 1,
        columns: 1,
    };

    #[test]
    fn every_kernel_converts_floats_as_a_saturating_cast_does() {
        let mut floats = vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0];
        floats.extend((-300..2500).map(|i| i as f32 / 2040.0));
        let expected: Vec<_> = floats.iter().flat_map(|x| [(x * 255.0) as u8; 3]).collect();
        let (bytes, shape) = (bytemuck::cast_slice(&floats), [1, 1, floats.len(), 1]);
        let batch = Batch::new(bytes, shape, [0, 0, 4, 0], Element::F32).unwrap();
        for kernel in Kernel::available() {
            assert_eq!(batch.tiled(ONE, kernel).unwrap().samples(), expected);
        }
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let bytes = |shape, strides| Batch::new(&[0; 4], shape, strides, Element::U8);
        assert!(bytes([1, 1, 5, 1], [0, 0, 1, 0]).is_err());
        for shape in [
            [2, 1, 1, 3],
            [1, 1 << 20, 1 << 20, 3],
            [1, 0, 1, 3],
            [1, 1, 1, 5],
        ] {
            let batch = bytes(shape, [0; 4]).unwrap();
            assert!(batch.tiled(ONE, Kernel::available()[0]).is_err());
        }
    }
}
