//! What a process and its forked children share about one log: whose turn it is to append, and
//! which file is live.
//!
//! Readers lose everything behind a torn record, and one of them never returns to a file once a
//! newer one exists. So when any of the family tears or replaces the file, all must move on.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::names::FileId;
use super::os::{PAGE_WORDS, SharedPage};

/// A process that holds one turn for this long is taken to have been killed in mid-append.
const PATIENCE: Duration = Duration::from_secs(2);

/// Two words of a shared page. Its first word counts those given out; they are never given out
/// again, because another process may still use them.
pub(super) struct Family {
    page: Arc<SharedPage>,
    first_word: usize,
}

impl Family {
    pub fn new() -> io::Result<Self> {
        static NEWEST: Mutex<Option<Arc<SharedPage>>> = Mutex::new(None);
        let mut newest = NEWEST.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            if let Some(page) = newest.clone() {
                let first_word = 1 + page.words()[0].fetch_add(2, Ordering::Relaxed) as usize;
                if first_word + 2 <= PAGE_WORDS {
                    return Ok(Self { page, first_word });
                }
            }
            *newest = Some(Arc::new(SharedPage::new()?));
        }
    }

    /// Waits for the other processes, but never for long.
    pub fn take_turn(&self) -> Turn<'_> {
        let words = &self.page.words()[self.first_word..];
        // The ticket is odd during a turn, and grows with each.
        let (ticket, live) = (&words[0], &words[1]);
        let mut watched = None;
        loop {
            let seen = ticket.load(Ordering::Relaxed);
            let busy = seen % 2 == 1;
            if busy {
                watched = watched.filter(|&(ticket, _)| ticket == seen);
                let waited = watched.get_or_insert((seen, Instant::now())).1.elapsed();
                if waited < PATIENCE {
                    std::thread::sleep(waited / 4);
                    continue;
                }
            }
            let own = seen + 1 + u64::from(busy);
            let swap = ticket.compare_exchange(seen, own, Ordering::Acquire, Ordering::Relaxed);
            if swap.is_ok() {
                let turn = Turn { ticket, own, live };
                if busy {
                    turn.set_live(None);
                }
                return turn;
            }
        }
    }
}

/// The right to append, until it is dropped.
pub(super) struct Turn<'a> {
    ticket: &'a AtomicU64,
    own: u64,
    live: &'a AtomicU64,
}

impl Turn<'_> {
    pub fn live(&self) -> Option<FileId> {
        FileId::from_bits(self.live.load(Ordering::Relaxed))
    }

    pub fn set_live(&self, file: Option<FileId>) {
        let bits = file.map_or(0, FileId::to_bits);
        self.live.store(bits, Ordering::Relaxed);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // This fails, as it should, if another process lost patience and took over.
        let (own, free) = (self.own, self.own + 1);
        let _ = (self.ticket).compare_exchange(own, free, Ordering::Release, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_never_ends_is_taken_over_and_its_file_retired() {
        let family = Family::new().unwrap();
        let abandoned = family.take_turn();
        abandoned.set_live(FileId::from_bits(1 << 40));
        assert!(abandoned.live().is_some());
        std::mem::forget(abandoned);
        assert!(family.take_turn().live().is_none());
    }

    #[test]
    fn logs_do_not_share_words() {
        let families: Vec<_> = (0..PAGE_WORDS).map(|_| Family::new().unwrap()).collect();
        for (number, family) in (1..).zip(&families) {
            family.take_turn().set_live(FileId::from_bits(number));
        }
        for (number, family) in (1..).zip(&families) {
            assert_eq!(family.take_turn().live(), FileId::from_bits(number));
        }
    }
}
