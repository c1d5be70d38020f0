//! Reads the event files of any producer.
//!
//! The caller does the I/O, so a file may be local or remote, may grow, and the reading may stop
//! between any two windows. A [`Merge`] says which bytes of a run's files it wants next, and hands
//! the events in them to a [`Sink`].
//!
//! ```
//! use tallyboard_core::format::{record, scalar::ScalarEvent};
//! use tallyboard_core::reader::{Columns, Kind, Merge};
//!
//! let mut file = Vec::new();
//! record::frame(&mut file, &ScalarEvent { wall_time: 1.0, step: 7, tag: "loss", value: 0.5 })?;
//!
//! let mut columns = Columns::new(Kind::Scalar, Box::new(|_tag| Ok(true)), false);
//! let (mut merge, mut damage) = (Merge::new(true), Vec::new());
//! // At first only 20 bytes have been written. That is a torn tail, and no damage.
//! for size in [20, file.len()] {
//!     merge.extend(&[("events.out.tfevents.1", size as u64)])?;
//!     while let Some(wanted) = merge.run(&mut columns, &mut damage)? {
//!         merge.supply(&file[wanted.offset as usize..size], size as u64)?;
//!     }
//! }
//! columns.end_run()?;
//! assert_eq!((columns.take_rows().numbers, damage), (vec![0.5], vec![]));
//! # Ok::<(), tallyboard_core::Error>(())
//! ```

mod audit;
mod buckets;
mod catalog;
mod columns;
mod cursor;
mod cuts;
mod merge;
mod overview;
mod points;
mod restarts;
mod rewrite;
mod room;
mod sessions;
mod spans;

pub use audit::{Audit, FileFacts, Problem};
pub use catalog::{Choose, Kind, LeftOut};
pub use columns::{Columns, Rows};
pub use cursor::{Cause, Damage, Record, Sink};
pub use merge::{Merge, Wanted};
pub use overview::{Line, Overview};
pub use points::Point;
pub use rewrite::{Edit, Rewrite, Tally};
pub use room::require_room;
