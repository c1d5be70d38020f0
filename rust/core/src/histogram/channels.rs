//! The peak of each channel: its largest magnitude, where NaN is above infinity.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::floats::{self, Floats};
use crate::Result;
use crate::array::{ArrayView, AxisInWalk};
use crate::error::{try_filled, try_with_capacity};

/// Runs shorter than this do not fill a vector.
const SHORT_RUN: usize = 16;
/// Up to this many peaks stay in the L1 cache.
const MOST_CACHED: usize = 4096;
/// A row of peaks is at least this long, so that the loop over it seldom starts again.
const SHORTEST_ROW: usize = 512;

/// What the peaks of an array's channels come to.
#[derive(Clone, Debug, PartialEq)]
pub struct Channels {
    /// How many channels are not all zero.
    pub alive: usize,
    /// The highest peak.
    pub highest: f64,
    /// The peak that a tenth of the channels, and at least one, come before.
    pub top_tenth: f64,
    /// The first channel that has the highest peak.
    pub highest_index: usize,
    /// Each channel's peak. One stands for all channels of a broadcast axis.
    pub peaks: Vec<f32>,
}

/// Without their signs, floats are ordered as their bits are, and NaN comes last.
enum Row {
    F32(Vec<u32>),
    F64(Vec<u64>),
}

pub(super) struct Peaks {
    axis: AxisInWalk,
    /// Each place takes `values_a_place` values of the walk in turn, round and round.
    row: Row,
    places: usize,
    values_a_place: usize,
}

impl Peaks {
    /// `None` for an empty array. A negative `axis` counts from the end.
    pub fn new(view: &ArrayView, axis: isize) -> Result<Option<Self>> {
        let axis = view.layout.axis_in_walk(axis)?;
        if view.stored_len() == 0 {
            return Ok(None);
        }
        let (places, values_a_place) = match axis.run.map(|run| (run, run * axis.len)) {
            None => (1, usize::MAX),
            // A place for each value of a short run makes the loop one over whole vectors.
            Some((run, cycle)) if run < SHORT_RUN || cycle <= MOST_CACHED => {
                (SHORTEST_ROW.next_multiple_of(cycle), 1)
            }
            Some((run, _)) => (axis.len, run),
        };
        Ok(Some(Self {
            axis,
            row: Row::zeros(places, floats::are_single(view.element))?,
            places,
            values_a_place,
        }))
    }

    pub fn blank(&self) -> Result<Self> {
        let row = Row::zeros(self.places, matches!(self.row, Row::F32(_)))?;
        Ok(Self { row, ..*self })
    }

    pub fn add(&mut self, view: &ArrayView, range: Range<usize>, level: Level) {
        let (mut position, run) = (range.start, self.values_a_place);
        floats::for_each(view, range, level, &mut |block| {
            dispatch!(level, _simd => match (&mut self.row, block) {
                (Row::F32(row), Floats::F32(block)) => {
                    raise(row, run, position, block, |value| value.abs().to_bits());
                }
                (Row::F64(row), Floats::F64(block)) => {
                    raise(row, run, position, block, |value| value.abs().to_bits());
                }
                _ => unreachable!("the row has the width of the array's floats"),
            });
            position += block.len();
        });
    }

    pub fn merge(&mut self, other: &Self) {
        match (&mut self.row, &other.row) {
            (Row::F32(row), Row::F32(other)) => raise(row, 1, 0, other, |bits| bits),
            (Row::F64(row), Row::F64(other)) => raise(row, 1, 0, other, |bits| bits),
            _ => unreachable!("both rows are of one array"),
        }
    }

    pub fn summary(&self) -> Result<Channels> {
        let mut peaks = self.of_stored_channels()?;
        let mut narrow = try_with_capacity(peaks.len())?;
        narrow.extend(peaks.iter().map(|&peak| f64::from_bits(peak) as f32));
        let alive = peaks.iter().filter(|&&peak| peak != 0).count();
        let highest = peaks.iter().copied().max().unwrap_or(0);
        let highest_index = peaks.iter().position(|&peak| peak == highest);
        let rank = (self.axis.len / 10).max(1).min(peaks.len() - 1);
        let top_tenth = *peaks.select_nth_unstable_by(rank, |a, b| b.cmp(a)).1;
        Ok(Channels {
            alive: alive * (self.axis.len / peaks.len()),
            highest: f64::from_bits(highest),
            top_tenth: f64::from_bits(top_tenth),
            highest_index: highest_index.unwrap_or(0),
            peaks: narrow,
        })
    }

    /// The bits of each peak as a float64. One peak stands for all channels of a broadcast axis.
    fn of_stored_channels(&self) -> Result<Vec<u64>> {
        let mut peaks = try_filled(0, self.axis.run.map_or(1, |_| self.axis.len))?;
        let places_a_channel = self.axis.run.map_or(1, |run| run / self.values_a_place);
        let bits = |peak: f64| if peak.is_nan() { f64::NAN } else { peak }.abs().to_bits();
        match &self.row {
            Row::F32(row) => raise(&mut peaks, places_a_channel, 0, row, |peak| {
                bits(f32::from_bits(peak).into())
            }),
            Row::F64(row) => raise(&mut peaks, places_a_channel, 0, row, |peak| {
                bits(f64::from_bits(peak))
            }),
        }
        if self.axis.is_reversed {
            peaks.reverse();
        }
        Ok(peaks)
    }
}

impl Row {
    fn zeros(places: usize, is_single: bool) -> Result<Self> {
        match is_single {
            true => try_filled(0, places).map(Self::F32),
            false => try_filled(0, places).map(Self::F64),
        }
    }
}

/// Raises the places of `row`, each by `run` values in turn. `values` starts at `position`.
#[inline(always)]
fn raise<T: Copy, B: Ord + Copy>(
    row: &mut [B],
    run: usize,
    position: usize,
    mut values: &[T],
    bits: impl Fn(T) -> B,
) {
    let (mut place, mut left) = (position / run % row.len(), run - position % run);
    while !values.is_empty() {
        let part;
        if run == 1 {
            (part, values) = values.split_at(values.len().min(row.len() - place));
            for (peak, &value) in row[place..].iter_mut().zip(part) {
                *peak = bits(value).max(*peak);
            }
            place = 0;
        } else {
            (part, values) = values.split_at(values.len().min(left));
            row[place] = part
                .iter()
                .map(|&value| bits(value))
                .fold(row[place], B::max);
            (place, left) = (if place + 1 < row.len() { place + 1 } else { 0 }, run);
        }
    }
}
