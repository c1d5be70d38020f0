//! The measures that are taken alongside a pass, while its chunk is in the cache.
//!
//! A further measure is a field of [`Extras`], with a line in each method. Each thread has its own
//! state and takes any chunks, so merging must give the same result in any order, up to the
//! rounding of float64.

use std::ops::Range;

use fearless_simd::Level;

use super::channels::Peaks;
use super::fingerprint::Sums;
use super::magnitudes::Magnitudes;
use super::parallel::{Crew, Worker};
use crate::Result;
use crate::array::ArrayView;
use crate::error::try_with_capacity;

#[derive(Default)]
pub(super) struct Extras {
    pub peaks: Option<Peaks>,
    pub magnitudes: Option<Magnitudes>,
    pub fingerprint: Option<Sums>,
}

impl Extras {
    pub fn is_empty(&self) -> bool {
        self.peaks.is_none() && self.magnitudes.is_none() && self.fingerprint.is_none()
    }

    /// The same measures, of no values yet.
    fn blank(&self) -> Result<Self> {
        Ok(Self {
            peaks: self.peaks.as_ref().map(Peaks::blank).transpose()?,
            magnitudes: self.magnitudes.as_ref().map(Magnitudes::blank),
            fingerprint: self.fingerprint.as_ref().map(Sums::blank).transpose()?,
        })
    }

    fn add(&mut self, view: &ArrayView, range: Range<usize>, level: Level) {
        if let Some(peaks) = &mut self.peaks {
            peaks.add(view, range.clone(), level);
        }
        if let Some(magnitudes) = &mut self.magnitudes {
            magnitudes.add(view, range.clone(), level);
        }
        if let Some(fingerprint) = &mut self.fingerprint {
            fingerprint.add(view, range, level);
        }
    }

    fn merge(&mut self, other: Self) {
        if let (Some(peaks), Some(other)) = (&mut self.peaks, other.peaks) {
            peaks.merge(&other);
        }
        if let (Some(magnitudes), Some(other)) = (&mut self.magnitudes, other.magnitudes) {
            magnitudes.merge(&other);
        }
        if let (Some(fingerprint), Some(other)) = (&mut self.fingerprint, other.fingerprint) {
            fingerprint.merge(&other);
        }
    }

    /// [`Crew::run_chunks`] over `view`, which also takes these measures.
    pub fn run_chunks<W: Worker, R: Send>(
        &mut self,
        view: &ArrayView,
        crew: Crew,
        workers: &mut [W],
        job: impl Fn(&mut W, Range<usize>) -> Result<R> + Sync,
        collect: impl FnMut(R),
    ) -> Result<()> {
        if self.is_empty() {
            return crew.run_chunks(workers, view.stored_len(), job, collect);
        }
        let mut both = try_with_capacity(workers.len())?;
        for worker in workers {
            both.push((worker, self.blank()?));
        }
        let job = |(worker, extras): &mut (&mut W, Self), range: Range<usize>| {
            let result = job(worker, range.clone())?;
            extras.add(view, range, crew.level);
            Ok(result)
        };
        crew.run_chunks(&mut both, view.stored_len(), job, collect)?;
        both.into_iter().for_each(|(_, extras)| self.merge(extras));
        Ok(())
    }
}

impl<W: Worker> Worker for (&mut W, Extras) {
    fn wind_up(&mut self) {
        self.0.wind_up();
    }
}
