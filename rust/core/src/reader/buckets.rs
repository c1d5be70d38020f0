//! Turns the two forms of a histogram record back into a [`Histogram`].

use super::room::require_room;
use crate::Result;
use crate::error::try_with_capacity;
use crate::format::messages::HistogramProto;
use crate::format::tensor::{TensorView, Unusable};
use crate::format::wire::{self, Number, Wire};
use crate::histogram::{DEFAULT_EDGES, Histogram, Stats};

const LIMITS_FIELD: u32 = 6;
const COUNTS_FIELD: u32 = 7;
/// The most memory that a bucket takes on its way into a [`Histogram`].
const BYTES_A_BUCKET: usize = 64;

/// A histogram as its record has it, known to be well-formed.
pub(super) enum Buckets<'a> {
    /// An encoded `HistogramProto`, and how many buckets it has.
    Legacy(&'a [u8], usize),
    /// The left edge, right edge and count of each bucket.
    Rows(TensorView<'a>),
}

impl<'a> Buckets<'a> {
    pub fn legacy(encoded: &'a [u8]) -> Result<Self, Unusable> {
        let (mut limits, mut counts) = (0, 0);
        wire::for_each_number(encoded, LIMITS_FIELD, Number::Fixed64, |_| limits += 1)?;
        wire::for_each_number(encoded, COUNTS_FIELD, Number::Fixed64, |_| counts += 1)?;
        if limits != counts {
            return Err(Unusable(
                "the histogram does not have as many limits as counts",
            ));
        }
        let is_double = |field: &(u32, Wire)| matches!(field, (6.., _) | (_, Wire::Fixed64(_)));
        if !wire::fields(encoded)
            .flatten()
            .all(|field| is_double(&field))
        {
            return Err(wire::Malformed.into());
        }
        Ok(Self::Legacy(encoded, counts))
    }

    pub fn of_tensor(tensor: TensorView<'a>) -> Result<Self, Unusable> {
        tensor.for_each_number(drop)?;
        if tensor.len > 0 && (tensor.rank, tensor.columns) != (2, 3) {
            return Err(Unusable("a histogram's tensor does not have three columns"));
        }
        Ok(Self::Rows(tensor))
    }

    /// The rows that TensorBoard draws: `min` is the first left edge and `max` the last right one.
    pub fn to_rows(&self) -> Result<Vec<[f64; 3]>> {
        let mut rows = self.require_room().and_then(try_with_capacity)?;
        match *self {
            Self::Rows(tensor) => {
                rows.resize(tensor.len / 3, [0.0; 3]);
                let mut cells = rows.as_flattened_mut().iter_mut();
                // `of_tensor` has seen that this succeeds.
                _ = tensor.for_each_number(|x| cells.next().into_iter().for_each(|cell| *cell = x));
            }
            Self::Legacy(encoded, len) => {
                let record = decoded(encoded, len);
                let inner = record.bucket_limit.split_last().map_or(&[][..], |s| s.1);
                let lefts = [&record.min].into_iter().chain(inner);
                let rights = inner.iter().chain([&record.max]);
                let all = lefts.zip(rights).zip(&record.bucket);
                rows.extend(all.map(|((&left, &right), &count)| [left, right, count]));
            }
        }
        Ok(rows)
    }

    /// `None` unless the counts are whole and the edges ascend.
    pub fn to_histogram(&self) -> Result<Option<Histogram>> {
        self.require_room()?;
        Ok(match *self {
            Self::Legacy(encoded, len) => of_legacy(&decoded(encoded, len)),
            Self::Rows(_) => of_rows(&self.to_rows()?),
        })
    }

    /// Returns the number of buckets.
    fn require_room(&self) -> Result<usize> {
        let len = match *self {
            Self::Legacy(_, len) => len,
            Self::Rows(tensor) => tensor.len / 3,
        };
        require_room(size_of::<Histogram>() + len.saturating_mul(BYTES_A_BUCKET)).map(|()| len)
    }
}

/// A record that [`Buckets::legacy`] has accepted, with `len` buckets.
fn decoded(encoded: &[u8], len: usize) -> HistogramProto {
    let mut record = HistogramProto::default();
    (record.bucket_limit, record.bucket) = (Vec::with_capacity(len), Vec::with_capacity(len));
    _ = prost::Message::merge(&mut record, encoded);
    record
}

fn of_legacy(record: &HistogramProto) -> Option<Histogram> {
    let (mut edges, mut counts) = (record.bucket_limit.clone(), &record.bucket[..]);
    match counts {
        // The writers put an empty bucket first, only to carry the first left edge.
        [0.0, rest @ ..] if !rest.is_empty() => counts = rest,
        _ => edges.insert(0, record.min.min(*edges.first()?)),
    }
    // Readers ignore the last limit, so it may be anything.
    if let [.., before, last] = &mut edges[..]
        && (last.is_nan() || last < before)
    {
        *last = record.max;
    }
    let stats = Stats {
        min: record.min,
        max: record.max,
        num: whole(record.num)?,
        sum: record.sum,
        sum_squares: record.sum_squares,
        ..Stats::EMPTY
    };
    assemble(edges, counts.iter().copied(), stats)
}

/// This form has no sums. Its writers make the outer edges those of the values.
fn of_rows(rows: &[[f64; 3]]) -> Option<Histogram> {
    if !rows.windows(2).all(|pair| pair[0][1] == pair[1][0]) {
        return None;
    }
    let (min, max) = (rows.first()?[0], rows.last()?[1]);
    let counts = rows.iter().map(|row| row[2]);
    let stats = Stats {
        min,
        max,
        num: whole(counts.clone().sum())?,
        sum: f64::NAN,
        sum_squares: f64::NAN,
        ..Stats::EMPTY
    };
    let edges = rows.iter().map(|row| row[0]).chain([max]).collect();
    assemble(edges, counts, stats)
}

fn assemble(
    edges: Vec<f64>,
    counts: impl Iterator<Item = f64>,
    mut stats: Stats,
) -> Option<Histogram> {
    if stats.num == 0 {
        stats = Stats::EMPTY;
    } else if !(stats.min.is_finite() && stats.max.is_finite() && stats.min <= stats.max) {
        return None;
    }
    let (mut all, mut uncounted) = (vec![0; edges.len() - 1], stats.num);
    for (place, count) in all.iter_mut().zip(counts) {
        *place = whole(count)?;
        uncounted = uncounted.checked_sub(*place)?;
    }
    // A record has only the default buckets in use. With all of them back, histograms add up.
    let first = DEFAULT_EDGES.partition_point(|&edge| edge < edges[0]);
    match DEFAULT_EDGES[first..].starts_with(&edges) {
        true => Histogram::of_default_buckets(first, &all, stats).ok(),
        false => Histogram::new(edges, all, stats).ok(),
    }
}

fn whole(count: f64) -> Option<u64> {
    let whole = count as i64;
    (whole >= 0 && whole as f64 == count).then_some(whole as u64)
}
