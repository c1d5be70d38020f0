//! Which instruction set and how many threads do the work.

use std::num::NonZero;

use fearless_simd::Level;

use crate::{Error, Result};

/// Past this, more threads only compete with the training job for memory bandwidth.
const DEFAULT_THREAD_CAP: usize = 8;
/// The most threads that can be asked for.
pub(crate) const MOST_THREADS: usize = 64;

/// One build of the kernels that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    name: &'static str,
    pub(crate) level: Level,
}

impl Kernel {
    /// The kernels that this CPU can run, fastest first. `portable` is always the last.
    pub fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            let best = Level::new();
            levels.extend(best.as_avx512().map(|cpu| ("avx512", Level::Avx512(cpu))));
            levels.extend(best.as_avx2().map(|cpu| ("avx2", Level::Avx2(cpu))));
        }
        levels.push(("portable", Level::baseline()));
        let kernel = |(name, level)| Self { name, level };
        levels.into_iter().map(kernel).collect()
    }

    /// The kernel of that name, if this CPU can run it.
    pub fn named(name: &str) -> Result<Self> {
        let available = Self::available();
        let found = available.iter().find(|kernel| kernel.name == name);
        found.copied().ok_or_else(|| {
            let names: Vec<_> = available.iter().map(Self::name).collect();
            let names = names.join(", ");
            Error::invalid(format!(
                "no kernel {name:?} on this CPU, which has: {names}"
            ))
        })
    }

    /// `avx512`, `avx2` or `portable`.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// The settings that decide speed. Counts depend on neither, and sums not on the threads.
#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    /// The instruction set.
    pub kernel: Kernel,
    /// The most threads that one call uses, the caller's included.
    pub threads: usize,
}

impl Runtime {
    /// Reads `TALLYBOARD_KERNEL`, `TALLYBOARD_THREADS`, `OMP_NUM_THREADS` and `LOCAL_WORLD_SIZE`.
    pub fn from_environment() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let kernel = match variable("TALLYBOARD_KERNEL") {
            Some(name) => Kernel::named(&name)
                .map_err(|error| Error::invalid(format!("TALLYBOARD_KERNEL: {error}")))?,
            None => Kernel::available()[0],
        };
        let threads = match variable("TALLYBOARD_THREADS") {
            Some(text) => thread_count(&text)
                .filter(|&count| count <= MOST_THREADS)
                .ok_or_else(|| {
                    Error::invalid(format!(
                        "TALLYBOARD_THREADS must be 1 to {MOST_THREADS}, not {text:?}"
                    ))
                })?,
            None => {
                let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
                // OpenMP takes a list, one count for each level of nesting.
                let openmp = variable("OMP_NUM_THREADS")
                    .and_then(|text| thread_count(text.split(',').next()?));
                let ranks = variable("LOCAL_WORLD_SIZE").and_then(|text| thread_count(&text));
                default_threads(cores, openmp, ranks)
            }
        };
        Ok(Self { kernel, threads })
    }
}

fn default_threads(cores: usize, openmp: Option<usize>, local_ranks: Option<usize>) -> usize {
    let allowed = match (openmp, local_ranks) {
        // torchrun sets 1 for several ranks on a host, however many of its cores are idle.
        (Some(1), Some(ranks @ 2..)) => cores / ranks,
        _ => openmp.unwrap_or(cores),
    };
    allowed.min(cores).clamp(1, DEFAULT_THREAD_CAP)
}

fn thread_count(text: &str) -> Option<usize> {
    text.trim().parse().ok().map(NonZero::get)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_under_torchrun_share_the_cores() {
        let on_16_cores = |openmp, ranks| default_threads(16, openmp, ranks);
        assert_eq!([1, 4, 32].map(|n| on_16_cores(Some(1), Some(n))), [1, 4, 1]);
        assert_eq!(on_16_cores(Some(2), Some(4)), 2);
        assert_eq!([None, Some(1)].map(|n| on_16_cores(n, None)), [8, 1]);
    }
}
