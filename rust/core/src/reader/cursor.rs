//! A place in one event file, and the way past damage.

use super::room::push;
use crate::format::record::{self, FOOTER, HEADER};
use crate::format::views::{EventView, Purpose, Unparsed, ValueView};
use crate::{Error, Result};

/// Protobuf cannot address more, so a longer record is not an event.
const LONGEST: usize = i32::MAX as usize;
/// The size of a record with no data.
const EMPTY: usize = HEADER + FOOTER;
/// How many times over a file may be checksummed in vain. A file full of valid headers that lead
/// nowhere would otherwise take quadratic time.
const MOST_WASTE: u64 = 8;
/// Records up to this size cost little to try, however many have failed.
const ALWAYS_TRIED: usize = 1 << 10;

/// A record with two valid checksums and a well-formed event.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The number of its file.
    pub file: usize,
    /// The same, unless the file is a later piece of a log. Then the number of the first piece.
    pub first_piece: usize,
    /// Whether no byte of the file comes before it.
    pub starts_file: bool,
    /// The bytes in the file, framing included.
    pub framed: &'a [u8],
    /// The event.
    pub event: EventView<'a>,
    /// The event's values.
    pub values: &'a [ValueView<'a>],
}

/// Takes the records of a run, in order.
pub trait Sink {
    /// Takes one record. An error ends the reading.
    fn take(&mut self, record: &Record<'_>) -> Result<()>;
}

/// What is wrong at the start of some skipped bytes.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    /// Zeros after a power cut, for example, or a file that is not an event file.
    #[error("a record's length is corrupt")]
    Length,
    /// The data changed, or its writer stopped in the middle and then went on.
    #[error("a record's checksum is wrong")]
    Checksum,
    /// The record ends after the file does. With nothing behind it, that is no damage.
    #[error("a record is cut short")]
    Torn,
    /// The checksums are right, but the data is not protobuf, or a tag is not UTF-8.
    #[error("a record is not a valid event")]
    Malformed,
}

/// Bytes that were skipped. Reading went on behind them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Damage {
    /// The number of their file.
    pub file: usize,
    /// Where they start.
    pub offset: u64,
    /// How many they are.
    pub size: u64,
    /// Why the first of them could not be read.
    pub cause: Cause,
}

/// The state of reading one file. It holds none of the file's bytes.
#[derive(Debug, Default)]
pub(super) struct Cursor {
    file: usize,
    pub first_piece: usize,
    offset: u64,
    wanted: usize,
    /// Where the bytes began that are being skipped.
    skipping: Option<(u64, Cause)>,
    /// Damage that reaches the end of the file is read again when the file has grown.
    reported: Option<u64>,
    wasted: u64,
    torn: u64,
    /// Whether the file has given a record.
    pub has_records: bool,
}

enum Next<'a> {
    Record(&'a [u8], &'a [u8]),
    Skip(usize, Cause),
    Need(usize),
    End,
}

impl Cursor {
    pub fn new(file: usize, first_piece: usize) -> Self {
        Self {
            file,
            first_piece,
            ..Self::default()
        }
    }

    /// Where in the file the next window must start.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The least size of the next window, which the file is known to have. Zero once the end of the
    /// file is reached. Feeding may go on from there if the file grows.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// At the end of the file: the size of the unfinished record there.
    pub fn torn_tail(&self) -> u64 {
        self.torn
    }

    /// Gives `sink` the records in `window`, and adds the damage that ends in it to `damage`.
    ///
    /// Stops before a summary or marker whose wall time is after `until`, and returns that time.
    /// Headers and graphs never wait, because they have the clock's time even where a program gives
    /// its points other times.
    pub fn feed(
        &mut self,
        mut window: &[u8],
        file_size: u64,
        until: f64,
        sink: &mut impl Sink,
        damage: &mut Vec<Damage>,
    ) -> Result<Option<f64>> {
        let mut values = Vec::new();
        let in_file = |offset| usize::try_from(file_size.saturating_sub(offset));
        loop {
            let left = in_file(self.offset).unwrap_or(usize::MAX);
            let (size, fault) = match self.examine(&window[..window.len().min(left)], left) {
                Next::Record(framed, data) => match EventView::parse(data, &mut values) {
                    Ok(event) => {
                        if let Some((start, cause)) = self.skipping.take() {
                            self.report(start, self.offset, cause, damage)?;
                        }
                        if event.wall_time > until
                            && matches!(event.purpose, Purpose::Summary | Purpose::Restart)
                        {
                            return Ok(Some(event.wall_time));
                        }
                        self.has_records = true;
                        sink.take(&Record {
                            file: self.file,
                            first_piece: self.first_piece,
                            starts_file: self.offset == 0,
                            framed,
                            event,
                            values: &values,
                        })?;
                        (framed.len(), None)
                    }
                    Err(Unparsed::Malformed) => (framed.len(), Some(Cause::Malformed)),
                    Err(Unparsed::OutOfMemory) => {
                        return Err(Error::OutOfMemory(2 * size_of_val(&values[..])));
                    }
                },
                Next::Skip(size, cause) => (size, Some(cause)),
                Next::Need(size) => {
                    self.wanted = size;
                    return Ok(None);
                }
                Next::End => return self.end(file_size, damage).map(|()| None),
            };
            if let Some(cause) = fault {
                self.skipping.get_or_insert((self.offset, cause));
            }
            self.offset += size as u64;
            window = &window[size..];
        }
    }

    /// Says what starts at `rest`, from where the file has `left` bytes.
    #[inline(always)]
    fn examine<'a>(&mut self, rest: &'a [u8], left: usize) -> Next<'a> {
        if left < HEADER {
            return Next::End;
        }
        if rest.len() < HEADER {
            return Next::Need(HEADER);
        }
        let size = match record::declared_size(rest) {
            // A search passes over lengths of zero, so it must also where a window starts.
            Some(EMPTY) if self.skipping.is_some() => return Next::Skip(1, Cause::Length),
            Some(size) if size <= LONGEST => size,
            _ => return Next::Skip(to_next_length(rest), Cause::Length),
        };
        if size > left {
            return Next::Skip(1, Cause::Torn);
        }
        if size > ALWAYS_TRIED && self.wasted / MOST_WASTE > self.offset + size as u64 {
            return Next::Skip(1, Cause::Checksum);
        }
        let Some(framed) = rest.get(..size) else {
            return Next::Need(left.min(size + HEADER));
        };
        match record::checked_data(framed) {
            Some(data) => Next::Record(framed, data),
            None => self.past_bad_data(rest, size, left),
        }
    }

    /// A record with a wrong checksum is either torn, with later records within its declared size,
    /// or whole. The data of a whole one may look like records, and must not be read as such.
    #[cold]
    fn past_bad_data(&mut self, rest: &[u8], size: usize, left: usize) -> Next<'static> {
        let with_next_header = left.min(size + HEADER);
        if rest.len() < with_next_header {
            return Next::Need(with_next_header);
        }
        self.wasted += size as u64;
        if size < left && record::declared_size(&rest[size..]).is_none() {
            return Next::Skip(1, Cause::Checksum);
        }
        // Only records that were appended after a tear can end exactly where this one does.
        let mut start = 1;
        while start < size {
            match record::whole_prefix(&rest[start..size]) {
                0 => start += to_next_length(&rest[start..size]),
                whole if start + whole == size => break,
                whole => start += whole,
            }
        }
        Next::Skip(start, Cause::Checksum)
    }

    /// Steps back to the end of the last good record, from where a longer file is read on.
    fn end(&mut self, file_size: u64, damage: &mut Vec<Damage>) -> Result<()> {
        let (start, cause) = self.skipping.take().unwrap_or((self.offset, Cause::Torn));
        (self.offset, self.wanted, self.wasted, self.torn) = (start, 0, 0, 0);
        if cause == Cause::Torn {
            self.torn = file_size.saturating_sub(start);
            return Ok(());
        }
        self.report(start, file_size, cause, damage)
    }

    fn report(&mut self, offset: u64, end: u64, cause: Cause, all: &mut Vec<Damage>) -> Result<()> {
        if self.reported.replace(offset) == Some(offset) {
            return Ok(());
        }
        let damage = Damage {
            file: self.file,
            offset,
            size: end.saturating_sub(offset),
            cause,
        };
        push(all, damage)
    }
}

/// How far it is to the next place that could be a record's length. At least one.
fn to_next_length(bytes: &[u8]) -> usize {
    let plausible = |length: &[u8]| length[4..] == [0; 4] && length[..4] != [0; 4];
    let later = bytes.get(1..).unwrap_or_default();
    let found = later.windows(8).position(plausible);
    1 + found.unwrap_or(later.len().saturating_sub(7))
}
