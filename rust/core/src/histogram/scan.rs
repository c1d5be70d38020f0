//! One pass over an array: its chunks are shared between threads and given to the kernels.

use std::ops::Range;

use fearless_simd::Level;
use half::{bf16, f16};

use super::binning::{Binning, Method};
use super::counts::Counts;
use super::extras::Extras;
use super::floats::{self, Floats};
use super::kernels::{self, BinnedTally, DefaultTally, Half, HalfTally, Search, pitch};
use super::parallel::{Crew, SHORT_CHUNK, USUAL_CHUNK, Worker, chunk_size};
use super::{Stats, default_edges};
use crate::Result;
use crate::array::{ArrayView, BLOCK, Element};

/// Up to this many values, copies of the counters cost more to clear and add up than they save.
const MOST_WITHOUT_COPIES: usize = 1024;
/// The copies for this many buckets lie close together, so that there is little to clear.
const FEW: usize = 256;
/// With more slots than this, four copies of the counters would crowd the L1 cache.
const MOST_COPIED: usize = 2048;
/// Another thread has to fetch the copies of each counter from the caller's cache, and add them up.
const WEIGHT_OF_COPIES: usize = 16;

/// The statistics of the stored elements.
pub(super) fn stats(view: &ArrayView, extras: &mut Extras, crew: Crew) -> Result<Stats> {
    // A quarter of the work of counting, so it takes more values to pay for a thread.
    let crew = crew.sized(view.stored_len() / 4, 0);
    let workers = &mut crew.workers(|| Ok(()))?;
    merged(view, extras, crew, workers, &|(), range, add| {
        floats::for_each(view, range, crew.level, &mut |block| {
            add(stats_of(block, crew.level))
        });
        Ok(())
    })
}

/// A pass for nothing but `extras`.
pub(super) fn extras_alone(view: &ArrayView, extras: &mut Extras, crew: Crew) -> Result<()> {
    let crew = crew.sized(view.stored_len() / 4, 0);
    let workers = &mut crew.workers(|| Ok(()))?;
    extras.run_chunks(view, crew, workers, |(), _| Ok(()), |()| ())
}

/// The counts of the stored elements, and their statistics if `with_stats`.
pub(super) fn count(
    view: &ArrayView,
    binning: &Binning,
    with_stats: bool,
    extras: &mut Extras,
    crew: Crew,
) -> Result<(Counts, Stats)> {
    let weight = if binning.buckets() < MOST_COPIED {
        WEIGHT_OF_COPIES
    } else {
        1
    };
    let crew = crew.sized(view.stored_len(), weight * binning.buckets());
    let is_short = view.stored_len() <= MOST_WITHOUT_COPIES;
    match (binning.method, binning.buckets()) {
        (Method::Table, _) if is_short => default::<0>(view, extras, crew),
        (Method::Table, _) => default::<{ pitch(default_edges::SLOTS) }>(view, extras, crew),
        (_, ..=FEW) => binned::<{ FEW + 16 }>(view, binning, with_stats, extras, crew),
        (_, ..MOST_COPIED) if !is_short => {
            binned::<{ pitch(MOST_COPIED) }>(view, binning, with_stats, extras, crew)
        }
        _ => binned::<0>(view, binning, with_stats, extras, crew),
    }
}

/// The default buckets of a long array of 16-bit floats, if this CPU counts those best in pairs.
pub(super) fn count_halves(
    view: &ArrayView,
    extras: &mut Extras,
    crew: Crew,
) -> Option<Result<(Counts, Stats)>> {
    match view.element {
        _ if !kernels::halves_are_best_paired(crew.level) => None,
        Element::F16 => Some(halves::<f16>(view, extras, crew)),
        Element::Bf16 => Some(halves::<bf16>(view, extras, crew)),
        _ => None,
    }
}

fn default<const PITCH: usize>(
    view: &ArrayView,
    extras: &mut Extras,
    crew: Crew,
) -> Result<(Counts, Stats)> {
    let singles = usize::from(floats::are_single(view.element)) * view.stored_len();
    let mut tallies =
        crew.workers(|| DefaultTally::<PITCH>::new(crew.level, singles / crew.threads))?;
    let stats = merged(view, extras, crew, &mut tallies, &|tally, range, add| {
        tally.make_room(range.len())?;
        floats::for_each(view, range, crew.level, &mut |block| match block {
            Floats::F32(block) => add(tally.count_f32(block)),
            Floats::F64(block) => add(tally.count_f64(block)),
        });
        Ok(())
    })?;
    Ok((Counts::sum_of(&mut tallies)?, stats))
}

fn halves<H: Half>(view: &ArrayView, extras: &mut Extras, crew: Crew) -> Result<(Counts, Stats)> {
    let crew = crew.sized(view.stored_len() / 2, 0);
    let mut tallies = crew.workers(|| HalfTally::<H>::new(crew.level))?;
    let stats = merged(view, extras, crew, &mut tallies, &|tally, range, add| {
        let mut outcome = Ok(());
        view.for_each_long_block(
            range,
            kernels::block_in_place(crew.level),
            &mut |words: &[u16]| match tally.count(bytemuck::cast_slice(words)) {
                Ok(stats) => add(stats),
                Err(error) => outcome = Err(error),
            },
        );
        outcome
    })?;
    Ok((Counts::sum_of(&mut tallies)?, stats))
}

fn binned<const PITCH: usize>(
    view: &ArrayView,
    binning: &Binning,
    with_stats: bool,
    extras: &mut Extras,
    crew: Crew,
) -> Result<(Counts, Stats)> {
    let (len, level) = (view.stored_len(), crew.level);
    let search = (binning.method == Method::Search)
        .then(|| Search::new(&binning.edges, len, floats::are_single(view.element)));
    let search = search.transpose()?;
    let new = || BinnedTally::<PITCH>::new(level, binning, search.as_ref(), len / crew.threads);
    let mut tallies = crew.workers(new)?;
    let stats = merged(view, extras, crew, &mut tallies, &|tally, range, add| {
        tally.make_room(range.len())?;
        floats::for_each(view, range, level, &mut |block| {
            match block {
                Floats::F32(block) => tally.count(block),
                Floats::F64(block) => tally.count(block),
            }
            if with_stats {
                add(stats_of(block, level));
            }
        });
        Ok(())
    })?;
    Ok((Counts::sum_of(&mut tallies)?, stats))
}

fn stats_of(block: Floats, level: Level) -> Stats {
    match block {
        Floats::F32(block) => kernels::stats(level, block),
        Floats::F64(block) => kernels::stats(level, block),
    }
}

/// Works on one chunk, and gives the statistics of each of its blocks to the function.
type OfChunk<'a, W> =
    &'a (dyn Fn(&mut W, Range<usize>, &mut dyn FnMut(Stats)) -> Result<()> + Sync);

/// The statistics of all blocks. They are merged in order within each chunk, and so are the chunks.
/// Short chunks give the sums that those of the usual length would.
fn merged<W: Worker>(
    view: &ArrayView,
    extras: &mut Extras,
    crew: Crew,
    workers: &mut [W],
    of_chunk: OfChunk<W>,
) -> Result<Stats> {
    let (mut all, mut usual_chunk, mut len) = (Stats::EMPTY, Stats::EMPTY, 0);
    if chunk_size(view.stored_len()) > SHORT_CHUNK {
        let job = |worker: &mut W, range| {
            let mut chunk = Stats::EMPTY;
            of_chunk(worker, range, &mut |block| chunk.merge(&block)).map(|()| chunk)
        };
        extras.run_chunks(view, crew, workers, job, |chunk| all.merge(&chunk))?;
        return Ok(all);
    }
    let job = |worker: &mut W, range| {
        let (mut blocks, mut count) = ([Stats::EMPTY; SHORT_CHUNK / BLOCK], 0);
        let mut keep = |block| (blocks[count], count) = (block, count + 1);
        of_chunk(worker, range, &mut keep).map(|()| (blocks, count))
    };
    extras.run_chunks(view, crew, workers, job, |(blocks, count)| {
        blocks[..count]
            .iter()
            .for_each(|block| usual_chunk.merge(block));
        len += SHORT_CHUNK;
        if len % USUAL_CHUNK == 0 {
            all.merge(&std::mem::replace(&mut usual_chunk, Stats::EMPTY));
        }
    })?;
    all.merge(&usual_chunk);
    Ok(all)
}
