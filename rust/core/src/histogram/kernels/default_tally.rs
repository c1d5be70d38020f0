//! One thread's counts of the default buckets, and the choice between pairs and single counts.

use std::marker::PhantomData;

use fearless_simd::{Level, dispatch};

use super::pairs::{BLOCKS_PER_SAMPLE, Estimator, Square, Window};
use super::{Counters, Float, Half, Stored, pitch, sample, table};
use crate::Result;
use crate::array::{BLOCK, LONG_BLOCK};
use crate::histogram::Stats;
use crate::histogram::counts::Parts;
use crate::histogram::default_edges::{SLOTS, bucket_of_slot, slot_of_f32};
use crate::histogram::parallel::Worker;

/// With fewer values for a thread, adding up the table of pairs costs more than it saves.
const FEWEST_FOR_PAIRS: usize = 1 << 18;
/// Pairs lose their lead if more than one value in this many is doubtful.
const DOUBT_RARITY: usize = 32;
/// How many values are counted singly after that has happened.
const VALUES_AFTER_FAILURE: usize = 1 << 20;

pub(in crate::histogram) struct DefaultTally<const PITCH: usize> {
    level: Level,
    counters: Counters<PITCH>,
    pairs: Option<Pairs>,
}

struct Pairs {
    estimator: Estimator,
    square: Square,
    /// `None` while values are counted singly.
    window: Option<Window>,
    blocks_until_sample: usize,
    /// The doubtful values of this window.
    doubts: usize,
    /// How many more doubts it takes to give up on the window.
    patience: usize,
}

impl<const PITCH: usize> DefaultTally<PITCH> {
    /// For about `singles` float32 values, and any number of float64.
    pub fn new(level: Level, singles: usize) -> Result<Self> {
        let pairs = |estimator: Estimator| {
            Some(Pairs {
                estimator,
                square: estimator.square()?,
                window: None,
                blocks_until_sample: 0,
                patience: 0,
                doubts: 0,
            })
        };
        let estimator = Estimator::of(level).filter(|_| singles >= FEWEST_FOR_PAIRS);
        Ok(Self {
            level,
            counters: Counters::new(SLOTS)?,
            pairs: estimator.and_then(pairs),
        })
    }

    pub fn make_room(&mut self, values: usize) -> Result<()> {
        self.counters.make_room(values)
    }

    /// Counts a block and returns its statistics, which are the same by either loop.
    pub fn count_f32(&mut self, block: &[f32]) -> Stats {
        let in_pairs = self.count_in_pairs(block);
        in_pairs.unwrap_or_else(|| self.count_singly(self.level, block))
    }

    pub fn count_f64(&mut self, block: &[f64]) -> Stats {
        // This loop takes a third longer with AVX-512 than with AVX2.
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = self.level.as_avx2() {
            return self.count_singly(Level::Avx2(simd), block);
        }
        self.count_singly(self.level, block)
    }

    fn count_singly<T: Float>(&mut self, level: Level, block: &[T]) -> Stats {
        dispatch!(level, simd => table::count(simd, self.counters.cells(), block))
    }

    /// `None` if the block is left to be counted singly.
    fn count_in_pairs<V: Stored<Float = f32>>(&mut self, block: &[V]) -> Option<Stats> {
        let pairs = self.pairs.as_mut()?;
        if pairs.blocks_until_sample == 0 {
            let window = Window::around(sample(block).map(V::float), pairs.window);
            if window != pairs.window || pairs.square.is_full() {
                pairs.settle(self.level, &mut self.counters);
            }
            pairs.window = window;
            pairs.blocks_until_sample = BLOCKS_PER_SAMPLE;
            pairs.patience = block.len().max(BLOCK);
        }
        pairs.blocks_until_sample -= 1;
        let (window, cells) = (pairs.window?, self.counters.cells());
        let (stats, doubts) = pairs
            .estimator
            .count(window, &mut pairs.square, cells, block);
        pairs.doubts += doubts;
        pairs.patience = (pairs.patience + block.len() / DOUBT_RARITY).saturating_sub(doubts);
        if pairs.patience == 0 {
            pairs.settle(self.level, &mut self.counters);
            pairs.blocks_until_sample = VALUES_AFTER_FAILURE / block.len().max(BLOCK);
        }
        Some(stats)
    }
}

impl<const PITCH: usize> Worker for DefaultTally<PITCH> {
    fn wind_up(&mut self) {
        if let Some(pairs) = &mut self.pairs {
            pairs.settle(self.level, &mut self.counters);
        }
        self.counters.wind_up();
    }
}

impl<const PITCH: usize> Parts for DefaultTally<PITCH> {
    fn for_each_used(&mut self, mut visit: impl FnMut(usize, u64)) {
        self.wind_up();
        self.counters.for_each_used(|slot, count| {
            bucket_of_slot(slot).inspect(|&bucket| visit(bucket, count));
        });
    }
}

impl Pairs {
    /// Ends the window, and moves its counts to `counters`.
    fn settle<const PITCH: usize>(&mut self, level: Level, counters: &mut Counters<PITCH>) {
        if let Some(window) = self.window.take() {
            window.settle(level, &mut self.square, self.doubts, counters.cells());
            self.doubts = 0;
        }
    }
}

/// Whether [`HalfTally`] can count pairs on this CPU.
pub(in crate::histogram) fn halves_are_best_paired(level: Level) -> bool {
    Estimator::of(level).is_some()
}

/// The length of a block of float32 or 16-bit floats that is read where it lies. The loop that
/// estimates buckets has a cost for each block, which shows at its speed.
pub(in crate::histogram) fn block_in_place(level: Level) -> usize {
    Estimator::of(level).map_or(BLOCK, |_| LONG_BLOCK)
}

const PATTERNS: usize = 1 << 16;

/// The same for a long array of 16-bit floats, whose single counts go by bit pattern.
pub(in crate::histogram) struct HalfTally<H> {
    tally: DefaultTally<{ pitch(SLOTS) }>,
    /// Made on first use, since it fills a megabyte.
    patterns: Option<Counters<{ pitch(PATTERNS) }>>,
    kind: PhantomData<fn(H)>,
}

impl<H: Half> HalfTally<H> {
    pub fn new(level: Level) -> Result<Self> {
        Ok(Self {
            tally: DefaultTally::new(level, usize::MAX)?,
            patterns: None,
            kind: PhantomData,
        })
    }

    pub fn count(&mut self, block: &[H]) -> Result<Stats> {
        self.tally.make_room(block.len())?;
        if let Some(stats) = self.tally.count_in_pairs(block) {
            return Ok(stats);
        }
        let patterns = match &mut self.patterns {
            Some(patterns) => patterns,
            none => none.insert(Counters::new(PATTERNS)?),
        };
        patterns.make_room(block.len())?;
        let cells = patterns.cells();
        Ok(dispatch!(self.tally.level, simd => table::count_patterns(simd, cells, block)))
    }
}

impl<H: Half> Worker for HalfTally<H> {
    fn wind_up(&mut self) {
        self.tally.wind_up();
        self.patterns.iter_mut().for_each(Worker::wind_up);
    }
}

impl<H: Half> Parts for HalfTally<H> {
    fn for_each_used(&mut self, mut visit: impl FnMut(usize, u64)) {
        self.tally.for_each_used(&mut visit);
        if let Some(patterns) = &mut self.patterns {
            patterns.for_each_used(|bits, count| {
                let value = bytemuck::must_cast::<u16, H>(bits as u16).float();
                bucket_of_slot(slot_of_f32(value.to_bits()))
                    .inspect(|&bucket| visit(bucket, count));
            });
        }
    }
}
