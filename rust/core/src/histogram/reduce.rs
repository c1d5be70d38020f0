//! The entry points: picks the passes that a rule and an element type need.

use std::cmp::Reverse;

use super::binning::Binning;
use super::{BinRule, Histogram, parallel, patterns, scan};
use crate::Result;
use crate::array::ArrayView;
use crate::runtime::Runtime;

/// The histogram of an array. NaN and infinities are counted apart from the buckets.
pub fn histogram(view: &ArrayView, rule: &BinRule, runtime: Runtime) -> Result<Histogram> {
    let (binning, mut counts, stats) = if patterns::pay_off(view) {
        let patterns = patterns::count(view, runtime)?;
        let stats = patterns.stats();
        let binning = Binning::new(rule, stats.extent(), view.element)?;
        let counts = patterns.counts(&binning)?;
        (binning, counts, stats)
    } else if rule.needs_extent() {
        let stats = scan::stats(view, runtime);
        let binning = Binning::new(rule, stats.extent(), view.element)?;
        let (counts, _) = scan::count(view, &binning, false, runtime)?;
        (binning, counts, stats)
    } else {
        let binning = Binning::new(rule, None, view.element)?;
        let (counts, stats) = scan::count(view, &binning, true, runtime)?;
        (binning, counts, stats)
    };
    let repeat = view.layout.repeat;
    if repeat > 1 {
        counts.iter_mut().for_each(|count| *count *= repeat);
    }
    Ok(Histogram {
        edges: binning.edges,
        counts,
        stats: stats.repeated(repeat),
    })
}

/// The same results as [`histogram`] for each array, sooner: threads start once and take whole
/// arrays, and only those too large to share out fairly are split.
pub fn histograms(jobs: &[(ArrayView, &BinRule)], runtime: Runtime) -> Vec<Result<Histogram>> {
    let len = |index: usize| jobs[index].0.stored_len();
    let total = (0..jobs.len()).map(len).fold(0, usize::saturating_add);
    let threads = parallel::thread_count(total, 0, runtime.threads);
    let mut order: Vec<_> = (0..jobs.len()).collect();
    order.sort_by_key(|&index| Reverse(len(index)));
    let (split, whole) = order.split_at(order.partition_point(|&i| len(i) > total / (8 * threads)));

    let one = |index: usize, threads| {
        let (view, rule) = &jobs[index];
        (index, histogram(view, rule, Runtime { threads, ..runtime }))
    };
    let mut results: Vec<_> = split.iter().map(|&index| one(index, threads)).collect();
    let workers = &mut vec![(); threads.min(whole.len()).max(1)];
    results.extend(parallel::run(workers, whole.len(), |(), i| {
        one(whole[i], 1)
    }));
    results.sort_unstable_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
