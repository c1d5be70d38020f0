//! Takes the records of a run's files in the order of their wall times.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::cursor::{Cursor, Damage, Sink};
use super::room::{push, require_room};
use crate::format::names;
use crate::{Error, Result};

/// The bytes that [`Merge::run`] needs in order to go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wanted {
    /// The number of the file.
    pub file: usize,
    /// Where they start.
    pub offset: u64,
    /// How many they must be, unless the file ends first.
    pub least: usize,
    /// How many windows of other files are in use.
    pub held: usize,
}

struct File<W> {
    cursor: Cursor,
    size: u64,
    is_unread: bool,
    /// Bytes from this offset on.
    window: Option<(u64, W)>,
}

/// A wall time as an integer that sorts the same way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn(i64);

impl Turn {
    /// The turn of a file whose next wall time is not known yet.
    const FIRST: Self = Self::at(f64::NEG_INFINITY);

    const fn at(time: f64) -> Self {
        // Adding zero makes the two zeros one.
        Self(Self::flipped((time + 0.0).to_bits() as i64))
    }

    fn time(self) -> f64 {
        f64::from_bits(Self::flipped(self.0) as u64)
    }

    const fn flipped(bits: i64) -> i64 {
        if bits < 0 { bits ^ i64::MAX } else { bits }
    }
}

/// The state of reading a run. `W` is a window: some bytes of a file.
///
/// Each file's own order is kept, and the pieces of one log follow each other.
pub struct Merge<W> {
    files: Vec<File<W>>,
    by_time: bool,
    queue: BinaryHeap<Reverse<(Turn, usize)>>,
    held: usize,
}

impl<W: AsRef<[u8]>> Merge<W> {
    /// Without `by_time`, the files are read one after another.
    pub fn new(by_time: bool) -> Self {
        Self {
            files: Vec::new(),
            by_time,
            queue: BinaryHeap::new(),
            held: 0,
        }
    }

    /// Gives the name and size of each file, in the order of the names. When all is read, this may
    /// be called again with files that have grown, and with new ones at the end.
    pub fn extend(&mut self, files: &[(impl AsRef<str>, u64)]) -> Result<()> {
        let series = |number: usize| names::series_of(files[number].0.as_ref());
        for (number, &(_, size)) in files.iter().enumerate() {
            if number == self.files.len() {
                let continues =
                    number > 0 && series(number).is_some_and(|s| series(number - 1) == Some(s));
                let previous = self.files.last().filter(|_| continues);
                let first_piece = previous.map_or(number, |file| file.cursor.first_piece);
                let file = File {
                    cursor: Cursor::new(number, first_piece),
                    size: 0,
                    is_unread: false,
                    window: None,
                };
                push(&mut self.files, file)?;
            }
            let file = &mut self.files[number];
            (file.is_unread, file.size) = (file.size != size, size);
        }
        let reserved = self.queue.try_reserve(files.len());
        reserved.map_err(|_| Error::OutOfMemory(files.len()))?;
        for number in 0..files.len() {
            if self.files[number].cursor.first_piece == number {
                self.queue_piece(number, number);
            }
        }
        Ok(())
    }

    /// Gives `sink` records until more bytes are needed, or all files are read.
    pub fn run(
        &mut self,
        sink: &mut impl Sink,
        damage: &mut Vec<Damage>,
    ) -> Result<Option<Wanted>> {
        while let Some(Reverse((turn, number))) = self.queue.pop() {
            // Among equal times, the order of the names decides.
            let until = match self.queue.peek().filter(|_| self.by_time) {
                Some(&Reverse((next, other))) if number < other => next.time(),
                Some(&Reverse((next, _))) => next.time().next_down(),
                None => f64::INFINITY,
            };
            let file = &mut self.files[number];
            let Some((start, window)) = &file.window else {
                self.queue.push(Reverse((turn, number)));
                return Ok(Some(Wanted {
                    file: number,
                    offset: file.cursor.offset(),
                    least: file.cursor.wanted(),
                    held: self.held,
                }));
            };
            let rest = &window.as_ref()[(file.cursor.offset() - start) as usize..];
            let waits_for = file.cursor.feed(rest, file.size, until, sink, damage)?;
            // Most files begin long after the others, and must not hold memory until then.
            if waits_for.is_none() || turn == Turn::FIRST {
                (file.window, self.held) = (None, self.held - 1);
            }
            let first_piece = file.cursor.first_piece;
            match waits_for {
                Some(time) => self.queue.push(Reverse((Turn::at(time), number))),
                None if file.cursor.wanted() > 0 => self.queue.push(Reverse((turn, number))),
                None => self.queue_piece(first_piece, number + 1),
            }
        }
        Ok(None)
    }

    /// Hands over what [`Self::run`] wanted. If the file has shrunk, `size` is its new size.
    pub fn supply(&mut self, window: W, size: u64) -> Result<()> {
        require_room(size_of::<W>())?;
        let Some(&Reverse((_, number))) = self.queue.peek() else {
            return Err(Error::invalid("no bytes are wanted"));
        };
        let file = &mut self.files[number];
        let replaced = file.window.replace((file.cursor.offset(), window));
        self.held += usize::from(replaced.is_none());
        file.size = size;
        Ok(())
    }

    /// For each file that is read, the size of the unfinished record at its end.
    pub fn torn_tails(&self) -> impl Iterator<Item = u64> {
        self.files.iter().map(|file| file.cursor.torn_tail())
    }

    /// Whether any file has given a record.
    pub fn has_records(&self) -> bool {
        self.files.iter().any(|file| file.cursor.has_records)
    }

    /// Queues the first unread file from the number `from` on that belongs with `first_piece`.
    fn queue_piece(&mut self, first_piece: usize, from: usize) {
        let later = self.files[from..].iter();
        let mut pieces = later.take_while(|file| file.cursor.first_piece == first_piece);
        if let Some(skipped) = pieces.position(|file| file.is_unread) {
            self.queue.push(Reverse((Turn::FIRST, from + skipped)));
        }
    }
}
