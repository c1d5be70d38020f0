//! One pass over an array: blocks are converted to floats and given to the kernels.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::Stats;
use super::binning::Binning;
use super::kernels::{self, Float, Tally};
use super::parallel::{self, Chunks};
use crate::Result;
use crate::array::{ArrayView, BLOCK, Element, Word};
use crate::error::try_filled;
use crate::runtime::Runtime;

/// One thread's part in a pass.
trait Pass: Send {
    fn begin_chunk(&mut self, _len: usize) {}
    fn block<T: Float>(&mut self, level: Level, block: &[T]) -> Stats;
}

#[derive(Clone)]
struct StatsPass;

impl Pass for StatsPass {
    fn block<T: Float>(&mut self, level: Level, block: &[T]) -> Stats {
        kernels::stats(level, block)
    }
}

impl Pass for Tally<'_> {
    fn begin_chunk(&mut self, len: usize) {
        self.make_room(len);
    }

    fn block<T: Float>(&mut self, level: Level, block: &[T]) -> Stats {
        self.count(level, block)
    }
}

/// The statistics of the stored elements.
pub(super) fn stats(view: &ArrayView, runtime: Runtime) -> Stats {
    // Half the work of counting, so it takes twice the values to pay for a thread.
    let threads = parallel::thread_count(view.stored_len() / 2, 0, runtime.threads);
    run(view, &mut vec![StatsPass; threads], runtime)
}

/// The counts of the stored elements, and their statistics if `with_stats`.
pub(super) fn count(
    view: &ArrayView,
    binning: &Binning,
    with_stats: bool,
    runtime: Runtime,
) -> Result<(Vec<u64>, Stats)> {
    let threads = parallel::thread_count(view.stored_len(), binning.buckets(), runtime.threads);
    let mut tallies = (0..threads)
        .map(|_| Tally::new(binning, with_stats))
        .collect::<Result<Vec<_>>>()?;
    let stats = run(view, &mut tallies, runtime);
    let mut counts = try_filled(0, binning.buckets())?;
    for tally in &mut tallies {
        tally.add_to(&mut counts);
    }
    Ok((counts, stats))
}

fn run(view: &ArrayView, passes: &mut [impl Pass], runtime: Runtime) -> Stats {
    let chunks = Chunks::new(view.stored_len());
    let parts = parallel::run(passes, chunks.count(), |pass, index| {
        let range = chunks.range(index);
        pass.begin_chunk(range.len());
        let level = runtime.kernel.level;
        Chunk { view, range, level }.scan(pass)
    });
    let mut stats = Stats::EMPTY;
    parts.iter().for_each(|part| stats.merge(part));
    stats
}

struct Chunk<'a> {
    view: &'a ArrayView<'a>,
    range: Range<usize>,
    level: Level,
}

impl Chunk<'_> {
    fn scan(self, pass: &mut impl Pass) -> Stats {
        let (element, level) = (self.view.element, self.level);
        match element {
            Element::F32 => self.sum(|b: &[u32]| pass.block::<f32>(level, bytemuck::cast_slice(b))),
            Element::F64 => self.sum(|b: &[u64]| pass.block::<f64>(level, bytemuck::cast_slice(b))),
            Element::F16 => self.converted(pass, |bits: &[u16], floats| {
                bits.reinterpret_cast::<half::f16>()
                    .convert_to_f32_slice(floats);
            }),
            // Each arm names its type again, so that the conversion is compiled without a branch.
            Element::Bf16 => self.mapped(pass, |bits| Element::Bf16.narrow_value(bits)),
            Element::I16 => self.mapped(pass, |bits| Element::I16.narrow_value(bits)),
            Element::U16 => self.mapped(pass, |bits| Element::U16.narrow_value(bits)),
            Element::I32 => self.mapped(pass, |bits: u32| f64::from(bits as i32)),
            Element::U32 => self.mapped(pass, |bits: u32| f64::from(bits)),
            Element::I64 => self.mapped(pass, |bits: u64| bits as i64 as f64),
            Element::U64 => self.mapped(pass, |bits: u64| bits as f64),
            Element::I8 | Element::U8 | Element::Bool | Element::Coded(_) => {
                self.mapped(pass, |bits: u8| element.narrow_value(bits.into()))
            }
        }
    }

    fn mapped<W: Word, T: Float>(self, pass: &mut impl Pass, value: impl Fn(W) -> T) -> Stats {
        let level = self.level;
        self.converted(pass, |words, floats| {
            dispatch!(level, _simd => {
                for (float, &word) in floats.iter_mut().zip(words) {
                    *float = value(word);
                }
            });
        })
    }

    fn converted<W: Word, T: Float>(
        self,
        pass: &mut impl Pass,
        convert: impl Fn(&[W], &mut [T]),
    ) -> Stats {
        let (mut buffer, level) = ([T::NAN; BLOCK], self.level);
        self.sum(|words| {
            let floats = &mut buffer[..words.len()];
            convert(words, floats);
            pass.block(level, floats)
        })
    }

    fn sum<W: Word>(self, mut of_block: impl FnMut(&[W]) -> Stats) -> Stats {
        let mut stats = Stats::EMPTY;
        let visit = &mut |block: &[W]| stats.merge(&of_block(block));
        self.view.for_each_block(self.range, visit);
        stats
    }
}
