//! Shares the threads between many arrays.

use std::cmp::Reverse;

use super::parallel::{Crew, LARGEST_CHUNK, USUAL_CHUNK};
use crate::error::{try_collect, try_with_capacity};
use crate::{Error, Result};

/// Runs `work` on each job. Threads take whole jobs, and only those too large to share out fairly
/// are split. `len` gives a job's number of values.
///
/// A job that is refused has an error in its place. Any other error ends the call.
pub(super) fn run<J: Sync, R: Send>(
    jobs: &[J],
    crew: Crew,
    len: impl Fn(&J) -> usize,
    work: impl Fn(&J, Crew) -> Result<R> + Sync,
) -> Result<Vec<Result<R>>> {
    let total = jobs.iter().map(&len).fold(0, usize::saturating_add);
    let sharing = crew.sized(total / 2, 0).threads;
    let mut order = try_collect(0..jobs.len())?;
    order.sort_unstable_by_key(|&index| Reverse(len(&jobs[index])));
    // Nothing can be stopped in the middle of a whole job.
    let shortest_split = (total / (8 * sharing)).clamp(USUAL_CHUNK, LARGEST_CHUNK);
    let (split, whole) =
        order.split_at(order.partition_point(|&i| len(&jobs[i]) >= shortest_split));

    let mut results = try_with_capacity(jobs.len())?;
    for (indices, sharing, each) in [(split, 1, crew), (whole, sharing, crew.alone())] {
        let job = |(): &mut (), i: usize| match work(&jobs[indices[i]], each) {
            result @ (Ok(_) | Err(Error::Invalid(_))) => Ok((indices[i], result)),
            Err(error) => Err(error),
        };
        let workers = &mut vec![(); sharing.min(indices.len()).max(1)];
        crew.run(workers, indices.len(), job, |result| results.push(result))?;
    }
    results.sort_unstable_by_key(|&(index, _)| index);
    try_collect(results.into_iter().map(|(_, result)| result))
}
