//! Notices that an event file was deleted, and says which records went into it afterwards.
//!
//! Writing to a deleted file succeeds, and looking its name up costs as much as an append. So the
//! name is looked up rarely, and the records since the last look are kept to be written again.

use std::time::{Duration, Instant};

use super::handle::Handle;
use super::os;
use crate::format::record;

/// The usual time between two looks.
pub(super) const RARELY: Duration = Duration::from_secs(1);
/// For where the last records could not be written again later.
pub(super) const OFTEN: Duration = Duration::from_millis(1);
/// The most that is kept. The name is looked up before an append that would exceed it.
const MOST_BYTES: usize = 64 << 10;

/// The records that this process has appended since it last saw the file under its name.
pub(super) struct Unconfirmed {
    records: Vec<u8>,
    since: Instant,
}

impl Unconfirmed {
    pub fn new() -> Self {
        Self {
            records: Vec::new(),
            since: Instant::now(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Whether to look before appending `more` bytes.
    #[inline]
    pub fn is_due(&self, now: Instant, every: Duration, more: usize) -> bool {
        let too_many = self.records.len() + more > MOST_BYTES;
        too_many || now >= self.since + every
    }

    /// Keeps records that were appended. Larger ones were appended right after a look.
    #[inline]
    pub fn keep(&mut self, records: &[u8]) {
        if records.len() <= MOST_BYTES && self.records.try_reserve(records.len()).is_ok() {
            self.records.extend_from_slice(records);
        }
    }

    /// Looks at the file. If it is gone, returns the records to write again. `is_local` says that
    /// link counts and times can be trusted.
    pub fn look(&mut self, handle: &mut Handle, is_local: bool) -> Option<Vec<u8>> {
        self.since = Instant::now();
        let lost = lost_bytes(handle, is_local).map(|lost| last_records(&self.records, lost));
        self.records.clear();
        lost
    }
}

/// How many of the file's last bytes may have been written in vain; `None` if the file is fine.
fn lost_bytes(handle: &mut Handle, is_local: bool) -> Option<u64> {
    let gone = os::is_gone(&handle.path);
    if !gone && handle.with_open(os::is_known_to_be_linked) == Some(true) {
        return None;
    }
    let Some(open) = handle.metadata() else {
        return gone.then_some(u64::MAX);
    };
    let unlinked = os::is_unlinked(&open);
    if !gone {
        // Both signs of a replacement, since some mounts make up link counts and others inodes.
        let named = unlinked.then(|| handle.path.metadata().ok()).flatten()?;
        return (!os::is_same_file(&open, &named)).then(|| open.len().saturating_sub(named.len()));
    }
    // A moved file still has its records, and one deleted after the last append was meant to go.
    let nothing_lost = is_local && (!unlinked || os::was_changed_after_writing(&open));
    Some(if nothing_lost { 0 } else { u64::MAX })
}

/// The fewest whole records at the end of `records` that cover its last `bytes`.
fn last_records(records: &[u8], bytes: u64) -> Vec<u8> {
    let before = records
        .len()
        .saturating_sub(bytes.try_into().unwrap_or(usize::MAX));
    records[record::whole_prefix(&records[..before])..].to_vec()
}
