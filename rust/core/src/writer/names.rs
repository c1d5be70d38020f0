//! File names. Readers take a directory's files in string order, so later ones must sort later.

use std::ffi::OsString;
use std::fs;
use std::num::NonZero;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};

const PREFIX: &str = "events.out.tfevents.";
const SECONDS_DIGITS: usize = 10;
const COUNTER_BITS: u32 = 20;
const COUNTER_END: u64 = 1_000_000;

/// The parts of a file's name that change within one log: the time and a counter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FileId(NonZero<u64>);

impl FileId {
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZero::new(bits).map(Self)
    }

    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    fn new(seconds: u64, counter: u64) -> Self {
        Self(NonZero::new(seconds << COUNTER_BITS | counter).unwrap_or(NonZero::<u64>::MIN))
    }
}

/// Where a log's files go, and the parts of their names that stay the same.
#[derive(Debug)]
pub struct Naming {
    pub(super) directory: PathBuf,
    host: String,
    /// Of the process that made the log, so that a forked child derives the same names.
    pid: u32,
    suffix: String,
}

impl Naming {
    /// Names are `events.out.tfevents.<seconds>.<host>.<pid>.<counter><suffix>`. A relative
    /// `directory` is resolved now.
    pub fn new(directory: &Path, host: &str, suffix: &str) -> Result<Self> {
        if suffix.contains(path::is_separator) || suffix.contains('\0') {
            let message = format!("filename_suffix {suffix:?} cannot be part of a file name");
            return Err(Error::invalid(message));
        }
        Ok(Self {
            directory: path::absolute(directory).map_err(|error| Error::io(directory, error))?,
            host: host.replace(path::is_separator, "_"),
            pid: std::process::id(),
            suffix: suffix.into(),
        })
    }

    pub(super) fn path(&self, id: FileId) -> PathBuf {
        self.directory.join(self.name(id))
    }

    /// A scratch file that no reader takes for an event file.
    pub(super) fn scratch_path(&self) -> PathBuf {
        let name = format!(".tallyboard-probe.{}.{}", self.host, std::process::id());
        self.directory.join(name)
    }

    /// A name that sorts after `previous` and after every event file in the directory. Where the
    /// clock alone does not give that, the name's time runs ahead of it.
    pub(super) fn next(&self, seconds: u64, previous: Option<FileId>) -> FileId {
        static COUNTER: AtomicU64 = AtomicU64::new(0);
        let counter = COUNTER.fetch_add(1, Ordering::Relaxed) % COUNTER_END;
        let entries = fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten();
        let names = entries.map(|entry| entry.file_name());
        let last = names
            .chain(previous.map(|id| self.name(id)))
            .filter_map(|name| Some((seconds_of(&name)?, name)))
            .max();
        let Some((last_seconds, last_name)) = last else {
            return FileId::new(seconds, counter);
        };
        let id = FileId::new(seconds.max(last_seconds), counter);
        if self.name(id) > last_name {
            id
        } else {
            FileId::new(last_seconds + 1, counter)
        }
    }

    fn name(&self, id: FileId) -> OsString {
        let (seconds, counter) = (
            id.to_bits() >> COUNTER_BITS,
            id.to_bits() % (1 << COUNTER_BITS),
        );
        let (host, pid, suffix) = (&self.host, self.pid, &self.suffix);
        format!("{PREFIX}{seconds:0SECONDS_DIGITS$}.{host}.{pid}.{counter:06}{suffix}").into()
    }
}

fn seconds_of(name: &OsString) -> Option<u64> {
    let rest = name.as_encoded_bytes().strip_prefix(PREFIX.as_bytes())?;
    str::from_utf8(rest.get(..SECONDS_DIGITS)?)
        .ok()?
        .parse()
        .ok()
}
