//! Which instruction set and how many threads do the work.

use std::num::NonZero;

use fearless_simd::Level;

use crate::{Error, Result};

/// Past this, more threads only compete with the training job for memory bandwidth.
const DEFAULT_THREAD_CAP: usize = 8;
const FORCED_THREAD_CAP: usize = 64;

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
    /// Reads `TALLYBOARD_KERNEL`, `TALLYBOARD_THREADS` and `OMP_NUM_THREADS`.
    pub fn from_environment() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let kernel = match variable("TALLYBOARD_KERNEL") {
            Some(name) => Kernel::named(&name)
                .map_err(|error| Error::invalid(format!("TALLYBOARD_KERNEL: {error}")))?,
            None => Kernel::available()[0],
        };
        let threads = match variable("TALLYBOARD_THREADS") {
            Some(text) => thread_count(&text)
                .filter(|&count| count <= FORCED_THREAD_CAP)
                .ok_or_else(|| {
                    Error::invalid(format!(
                        "TALLYBOARD_THREADS must be 1 to {FORCED_THREAD_CAP}, not {text:?}"
                    ))
                })?,
            None => {
                let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
                // OpenMP takes a list, one count for each level of nesting.
                let openmp = variable("OMP_NUM_THREADS")
                    .and_then(|text| thread_count(text.split(',').next()?));
                cores.min(openmp.unwrap_or(cores)).min(DEFAULT_THREAD_CAP)
            }
        };
        Ok(Self { kernel, threads })
    }
}

fn thread_count(text: &str) -> Option<usize> {
    text.trim().parse().ok().map(NonZero::get)
}
