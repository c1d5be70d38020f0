//! The entry points: picks the passes that a request and an element type need.

use super::binning::Binning;
use super::channels::{Channels, Peaks};
use super::counts::Counts;
use super::extras::Extras;
use super::fingerprint::{self, Fingerprint, Sums};
use super::magnitudes::{Magnitudes, format_limits};
use super::parallel::{Crew, Stop};
use super::patterns::{self, Patterns};
use super::rule::Kind;
use super::{BinRule, Histogram, Stats, batch, scan};
use crate::Result;
use crate::array::ArrayView;
use crate::runtime::Runtime;

/// What to measure of an array, besides its statistics.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    /// The bins of a histogram.
    pub rule: Option<&'a BinRule>,
    /// Whether to count magnitudes.
    pub magnitudes: bool,
    /// The axis along which the channels lie. A negative one counts from the end.
    pub channel_axis: Option<isize>,
    /// Whether to take a fingerprint.
    pub fingerprint: bool,
}

/// The answer to a [`Request`].
#[derive(Clone, Debug, PartialEq)]
pub struct Measured {
    /// The same as those of [`histogram`].
    pub stats: Stats,
    /// The same as that of [`histogram`].
    pub histogram: Option<Histogram>,
    /// How many values are not NaN; are zero; round to zero in float16; and do not round to
    /// infinity in float16. Then how many round to zero in e4m3 and in e5m2, once the largest finite
    /// magnitude is scaled to the format's largest value.
    pub magnitudes: Option<[u64; 6]>,
    /// `None` for an empty array too.
    pub channels: Option<Channels>,
    /// The same as that of [`fingerprints`].
    pub fingerprint: Option<Fingerprint>,
}

/// The histogram of an array. NaN and infinities are counted apart from the buckets.
pub fn histogram(
    view: &ArrayView,
    rule: &BinRule,
    runtime: Runtime,
    stop: Stop,
) -> Result<Histogram> {
    histogram_of_one(view, rule, Crew::new(runtime, stop))
}

/// The same results as [`histogram`] for each array, sooner: threads take whole arrays.
///
/// An array that its rule refuses has an error in its place. Any other error ends the call.
pub fn histograms(
    jobs: &[(ArrayView, &BinRule)],
    runtime: Runtime,
    stop: Stop,
) -> Result<Vec<Result<Histogram>>> {
    batch::run(
        jobs,
        Crew::new(runtime, stop),
        |(view, _)| view.stored_len(),
        |(view, rule), crew| histogram_of_one(view, rule, crew),
    )
}

/// Like [`histograms`], for any requests. An array is read once, and a second time for what
/// depends on its range: fitted bins and magnitudes.
pub fn measure(
    jobs: &[(ArrayView, Request)],
    runtime: Runtime,
    stop: Stop,
) -> Result<Vec<Result<Measured>>> {
    batch::run(
        jobs,
        Crew::new(runtime, stop),
        |(view, _)| view.stored_len(),
        |(view, request), crew| measure_one(view, *request, crew),
    )
}

/// Fingerprints and nothing else. Each array is a part of a whole, and comes with the position that
/// its first element has there.
pub fn fingerprints(
    jobs: &[(ArrayView, u64)],
    runtime: Runtime,
    stop: Stop,
) -> Result<Vec<Result<Fingerprint>>> {
    batch::run(
        jobs,
        Crew::new(runtime, stop),
        |(view, _)| view.element_count().try_into().unwrap_or(usize::MAX),
        |(view, start), crew| fingerprint::alone(view, *start, crew),
    )
}

fn histogram_of_one(view: &ArrayView, rule: &BinRule, crew: Crew) -> Result<Histogram> {
    let request = Request {
        rule: Some(rule),
        ..Request::default()
    };
    let measured = measure_one(view, request, crew)?;
    Ok(measured.histogram.expect("a rule gives a histogram"))
}

fn measure_one(view: &ArrayView, request: Request, crew: Crew) -> Result<Measured> {
    let mut extras = Extras::default();
    if let Some(axis) = request.channel_axis {
        extras.peaks = Peaks::new(view, axis)?;
    }
    if request.fingerprint && view.is_row_major() {
        extras.fingerprint = Some(Sums::new(0)?);
    }
    let (stats, found) = first_read(view, request.rule, &mut extras, crew)?;
    let fingerprint = match extras.fingerprint.take() {
        Some(sums) => Some(sums.finish(crew.level)),
        // That read went in the order of memory, which is not that of the positions.
        None if request.fingerprint => Some(fingerprint::alone(view, 0, crew)?),
        None => None,
    };
    let (buckets, magnitudes) = match found {
        Found::Patterns(patterns) => of_patterns(view, request, stats, &patterns)?,
        Found::Buckets(buckets) => second_read(view, request, stats, Some(buckets), crew)?,
        Found::Nothing => second_read(view, request, stats, None, crew)?,
    };

    let repeat = view.layout.repeat;
    let stats = stats.repeated(repeat);
    let histogram = buckets.map(|(Binning { edges, .. }, mut counts)| {
        if repeat > 1 {
            counts.used.iter_mut().for_each(|count| *count *= repeat);
        }
        Histogram {
            edges,
            counts,
            stats,
        }
    });
    Ok(Measured {
        stats,
        histogram,
        magnitudes: magnitudes.map(|counts| counts.map(|count| count * repeat)),
        channels: extras.peaks.as_ref().map(Peaks::summary).transpose()?,
        fingerprint,
    })
}

type Buckets = (Binning, Counts);

/// What the first read gives besides the statistics.
enum Found {
    Patterns(Patterns),
    Buckets(Buckets),
    Nothing,
}

fn first_read(
    view: &ArrayView,
    rule: Option<&BinRule>,
    extras: &mut Extras,
    crew: Crew,
) -> Result<(Stats, Found)> {
    let binning = |rule| Binning::new(rule, None, view.element);
    if patterns::pay_off(view) {
        if let Some(rule) = rule.filter(|rule| matches!(rule.kind, Kind::Default))
            && let Some((counts, stats)) = scan::count_halves(view, extras, crew).transpose()?
        {
            return Ok((stats, Found::Buckets((binning(rule)?, counts))));
        }
        let patterns = patterns::count(view, extras, crew)?;
        Ok((patterns.stats(), Found::Patterns(patterns)))
    } else if let Some(rule) = rule.filter(|rule| !rule.needs_extent()) {
        let binning = binning(rule)?;
        let (counts, stats) = scan::count(view, &binning, true, extras, crew)?;
        Ok((stats, Found::Buckets((binning, counts))))
    } else {
        Ok((scan::stats(view, extras, crew)?, Found::Nothing))
    }
}

/// The buckets and the magnitudes that were asked for. Reads nothing if none is missing.
fn second_read(
    view: &ArrayView,
    request: Request,
    stats: Stats,
    mut buckets: Option<Buckets>,
    crew: Crew,
) -> Result<(Option<Buckets>, Option<[u64; 6]>)> {
    let mut extras = Extras {
        magnitudes: request.magnitudes.then(|| Magnitudes::new(stats)),
        ..Extras::default()
    };
    if let (Some(rule), None) = (request.rule, &buckets) {
        let binning = Binning::new(rule, stats.extent(), view.element)?;
        let (counts, _) = scan::count(view, &binning, false, &mut extras, crew)?;
        buckets = Some((binning, counts));
    } else if !extras.is_empty() {
        scan::extras_alone(view, &mut extras, crew)?;
    }
    Ok((buckets, extras.magnitudes.as_ref().map(Magnitudes::counts)))
}

/// The same with no second read.
fn of_patterns(
    view: &ArrayView,
    request: Request,
    stats: Stats,
    patterns: &Patterns,
) -> Result<(Option<Buckets>, Option<[u64; 6]>)> {
    let mut buckets = None;
    if let Some(rule) = request.rule {
        let binning = Binning::new(rule, stats.extent(), view.element)?;
        let counts = patterns.counts(&binning)?;
        buckets = Some((binning, counts));
    }
    let magnitudes = || format_limits(&stats).map(|limit| patterns.count_up_to(limit));
    Ok((buckets, request.magnitudes.then(magnitudes)))
}
