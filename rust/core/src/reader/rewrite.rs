//! Makes one clean event file of a run's files.
//!
//! Only a later record can tell that a point is superseded, so the run is read more than once.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem;
use std::num::NonZero;

use prost::Message;

use super::catalog::{Catalog, Choose, Kind, LeftOut, legacy_kind};
use super::cursor::{Record, Sink};
use super::points::decode;
use super::restarts::{Fate, Judge};
use super::room::{push, require_room};
use super::sessions::SETTLED;
use crate::error::try_extend;
use crate::format::messages::Event;
use crate::format::views::{PayloadView, Purpose, ValueView, is_current};
use crate::format::{record, wire};
use crate::{Error, Result};

/// What becomes of a tag that is kept.
#[derive(Clone, Debug)]
pub struct Edit {
    /// Its name in the copy.
    pub name: String,
    /// One of this many points is kept, from the first on, and so is the last.
    pub every: NonZero<u64>,
}

/// What became of the values of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    /// Those in the copy.
    pub kept: u64,
    /// Those that were dropped or thinned out.
    pub dropped: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Finds the restarts.
    Survey,
    /// Counts the points that survive them, so that thinning knows the last.
    Count,
    Copy,
}

struct Plan {
    edit: Option<Edit>,
    /// The surviving points in this pass, and in the whole of the pass before.
    survivors: u64,
    all_survivors: u64,
    last_step: Option<i64>,
    /// If other tags get the same name: an index into `Rewrite::joined`.
    joined: Option<usize>,
}

#[derive(Default)]
struct TagFacts {
    /// The first metadata, which must go with the first value that is kept.
    metadata: Option<Vec<u8>>,
    has_payload: bool,
    is_started: bool,
}

/// The sink behind `tallyboard rewrite`.
///
/// To keep superseded points, it must get the files one after another. Each then keeps its header,
/// so that the copy has the same restarts as its source. Otherwise it must get them by wall time.
pub struct Rewrite {
    edit: Choose<Option<Edit>>,
    keep_superseded: bool,
    pass: Pass,
    catalog: Catalog<Plan>,
    tags: Vec<TagFacts>,
    judge: Judge,
    /// For each name that several tags get, the series and step of its last point in the copy.
    joined: Vec<Option<(usize, i64)>>,
    has_header: bool,
    last_time: f64,
    output: Vec<u8>,
    tally: Tally,
}

impl Rewrite {
    /// Starts the first pass. `edit` gives `None` for a tag that is dropped.
    pub fn new(edit: Choose<Option<Edit>>, keep_superseded: bool) -> Self {
        Self {
            edit,
            keep_superseded,
            pass: Pass::Survey,
            catalog: Catalog::default(),
            tags: Vec::new(),
            judge: Judge::default(),
            joined: Vec::new(),
            has_header: false,
            last_time: 0.0,
            output: Vec::new(),
            tally: Tally::default(),
        }
    }

    /// Ends a pass, and says whether the run must be read again. Only the last pass has output.
    pub fn end_pass(&mut self) -> Result<bool> {
        if self.pass == Pass::Copy {
            return Ok(false);
        }
        let verdict = self.judge.rewind()?;
        let supersedes = !self.keep_superseded && verdict.may_supersede();
        let mut edits = self.catalog.series.iter().flat_map(|s| &s.state.edit);
        if self.pass == Pass::Survey && supersedes && edits.any(|edit| edit.every.get() > 1) {
            self.pass = Pass::Count;
        } else {
            self.pass = Pass::Copy;
            if supersedes || (!self.keep_superseded && verdict.sessions.len() > 1) {
                let starts = verdict.sessions.iter().map(|session| session.span().0);
                self.last_time = starts.fold(f64::MAX, f64::min);
                let mut header = Event::file_version(0, self.last_time).encode_to_vec();
                let mut source = Vec::new();
                wire::put_bytes(&mut source, 1, SETTLED.as_bytes())?;
                wire::put_bytes(&mut header, 10, &source)?;
                record::frame(&mut self.output, &header[..])?;
                self.has_header = true;
            }
            self.find_joined()?;
        }
        self.catalog.rewind();
        for plan in self.catalog.series.iter_mut().map(|s| &mut s.state) {
            (plan.all_survivors, plan.last_step) = (mem::take(&mut plan.survivors), None);
        }
        Ok(true)
    }

    /// The records that the copy has gained since the last call.
    pub fn take_output(&mut self) -> Vec<u8> {
        mem::take(&mut self.output)
    }

    /// What became of the values so far.
    pub fn outcome(&self) -> Result<(Tally, Vec<LeftOut>)> {
        Ok((self.tally, self.catalog.left_out()?))
    }

    fn find_joined(&mut self) -> Result<()> {
        let (all, mut firsts, mut pairs) = (&mut self.catalog.series, HashMap::new(), Vec::new());
        (firsts.try_reserve(all.len())).map_err(|_| Error::OutOfMemory(all.len()))?;
        for (number, series) in all.iter().enumerate() {
            if let Some(edit) = series.state.edit.as_ref() {
                let first = *firsts.entry(&edit.name).or_insert(number);
                if all[first].tag_number != series.tag_number {
                    push(&mut pairs, (first, number))?;
                }
            }
        }
        for (first, other) in pairs {
            if all[first].kind != all[other].kind {
                return Err(self.refusal(first, other, "they hold different kinds of data"));
            }
            push(&mut self.joined, None)?;
            let shared = *all[first].state.joined.get_or_insert(self.joined.len() - 1);
            all[other].state.joined = Some(shared);
        }
        Ok(())
    }

    /// Tags may get one name if each goes on where the other stopped. Any reader would take their
    /// points for restarts of each other otherwise.
    fn check_join(&mut self, number: usize, step: i64) -> Result<()> {
        if let Some(joined) = self.catalog.series[number].state.joined
            && let Some((other, last)) = self.joined[joined].replace((number, step))
            && other != number
            && (step < last || (step == last && self.keep_superseded))
        {
            let reason = format!("step {step} would come after step {last}");
            return Err(self.refusal(other, number, &reason));
        }
        Ok(())
    }

    fn refusal(&self, first: usize, second: usize, reason: &str) -> Error {
        let [first, second] = [first, second].map(|number| &self.catalog.series[number].tag);
        Error::invalid(format!(
            "the tags '{first:.200}' and '{second:.200}' cannot get one name, because {reason}; \
             choose another name, or drop one of them"
        ))
    }

    fn copy(&mut self, record: &Record, begins_session: bool) -> Result<()> {
        let event = &record.event;
        let has_time = event.wall_time.is_finite();
        if has_time {
            self.last_time = event.wall_time;
        }
        let is_first = !mem::replace(&mut self.has_header, true);
        let needs_header = is_first || (begins_session && self.keep_superseded);
        match event.purpose {
            Purpose::Version(version) if needs_header && is_current(version) => {}
            _ if needs_header => {
                record::frame(&mut self.output, &Event::file_version(0, self.last_time))?;
                return self.copy(record, false);
            }
            Purpose::Version(_) => return Ok(()),
            Purpose::Restart if !self.keep_superseded => return Ok(()),
            _ => {}
        }
        let mut values = Vec::new();
        for value in record.values {
            if let Some(copy) = self.copy_of(value, event.step)? {
                push(&mut values, copy)?;
            }
        }
        let untouched = values.iter().filter(|v| matches!(v, Cow::Borrowed(_)));
        if has_time && untouched.count() == record.values.len() {
            try_extend(&mut self.output, record.framed)
        } else if values.is_empty() && !record.values.is_empty() {
            Ok(())
        } else {
            let edited = event.edited(self.last_time, &values)?;
            record::frame(&mut self.output, &edited[..])
        }
    }

    /// The number of the value's series, unless the value is dropped, unusable or superseded.
    fn survivor(&mut self, value: &ValueView, step: i64) -> Result<Option<usize>> {
        let number = self.catalog.file(value, |_| {
            Ok(Plan {
                edit: (self.edit)(value.tag)?,
                survivors: 0,
                all_survivors: 0,
                last_step: None,
                joined: None,
            })
        })?;
        let series = &mut self.catalog.series[number];
        while self.tags.len() <= series.tag_number {
            push(&mut self.tags, TagFacts::default())?;
        }
        let tag = &mut self.tags[series.tag_number];
        tag.has_payload |= value.payload != PayloadView::Absent;
        if tag.metadata.is_none()
            && let Some(metadata) = value.metadata()
        {
            require_room(metadata.encoded.len())?;
            tag.metadata = Some(metadata.encoded.to_vec());
        }
        // An empty value at the start of a tag makes TensorBoard hide the others.
        let is_hollow = value.payload == PayloadView::Absent && series.kind == Kind::Other;
        if series.state.edit.is_none() || (is_hollow && tag.has_payload) {
            self.tally.dropped += u64::from(self.pass == Pass::Copy);
            return Ok(None);
        }
        let is_superseded =
            !self.keep_superseded && self.judge.fate(number, series.kind)? != Fate::Kept;
        if let Err(reason) = decode(series.kind, value) {
            series.refuse(reason);
            return Ok(None);
        }
        if is_superseded {
            series.superseded += 1;
            return Ok(None);
        }
        // The Monitor's records of one step belong together, and count as one point.
        let repeats = series.state.last_step.replace(step) == Some(step);
        series.state.survivors += u64::from(!(repeats && series.kind == Kind::Tallyboard));
        Ok(Some(number))
    }

    /// The value as the copy has it, if it does.
    fn copy_of<'a>(&mut self, value: &ValueView<'a>, step: i64) -> Result<Option<Cow<'a, [u8]>>> {
        let Some(number) = self.survivor(value, step)? else {
            return Ok(None);
        };
        self.check_join(number, step)?;
        let series = &self.catalog.series[number];
        let plan = &series.state;
        let is_kept = |edit: &&Edit| {
            (plan.survivors - 1) % edit.every == 0 || plan.survivors == plan.all_survivors
        };
        let Some(edit) = plan.edit.as_ref().filter(is_kept) else {
            self.tally.dropped += 1;
            return Ok(None);
        };
        self.tally.kept += 1;
        let tag = &mut self.tags[series.tag_number];
        let needs_metadata = legacy_kind(value.payload).is_none() && !tag.is_started;
        tag.is_started |= needs_metadata || value.metadata().is_some();
        let moved = tag.metadata.as_deref();
        let moved = moved.filter(|_| needs_metadata && value.metadata().is_none());
        if moved.is_none() && edit.name == value.tag {
            return Ok(Some(Cow::Borrowed(value.encoded)));
        }
        require_room(edit.name.len() + value.encoded.len())?;
        Ok(Some(Cow::Owned(value.edited(&edit.name, moved)?)))
    }
}

impl Sink for Rewrite {
    fn take(&mut self, record: &Record<'_>) -> Result<()> {
        let begins_session = self.judge.see(record)?;
        if self.pass == Pass::Copy {
            return self.copy(record, begins_session);
        }
        let mut values = record.values.iter();
        values.try_for_each(|value| self.survivor(value, record.event.step).map(drop))
    }
}
