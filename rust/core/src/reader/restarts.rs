//! The rule for points that a restart superseded, as `docs/reference/reader.md` states it.
//!
//! Only later records can tell that a point is superseded. So a [`History`] first takes a whole
//! run, and then gives a [`Verdict`] on any point. Both remember restarts, and no points.

use std::mem;

use super::catalog::Kind;
use super::cursor::Record;
use super::cuts::{Cuts, Moment};
use super::room::push;
use super::sessions::{Session, Sessions};
use super::spans::{Span, spans_of};
use crate::Result;
use crate::error::try_collect;

/// By how many seconds the clock of a resumed job may be behind, for its marker to count.
const CLOCK_SKEW: f64 = 60.0;

/// What the rule says of a point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    Kept,
    /// A marker superseded it.
    Purged,
    /// A later point of its tag superseded it.
    Replaced,
}

/// The steps of one series in one session.
#[derive(Debug)]
struct Track {
    session: usize,
    last: i64,
    lowest: i64,
    cuts: Cuts,
    /// The lowest step that a later restart logged.
    replaced_from: Option<i64>,
}

/// The sessions of a run and the steps of its series, so far.
#[derive(Debug, Default)]
pub(super) struct History {
    pub sessions: Sessions,
    /// For each series, its tracks by session.
    tracks: Vec<Vec<Track>>,
}

impl History {
    /// Takes a value of the record that `sessions` saw last.
    #[inline(always)]
    pub fn note(&mut self, series: usize, kind: Kind, at: &Moment) -> Result<()> {
        if let Some([.., track]) = self.tracks.get_mut(series).map(Vec::as_mut_slice)
            && track.session == at.session
            && track.last <= at.step
        {
            track.last = at.step;
            return Ok(());
        }
        self.note_any(series, kind, *at)
    }

    fn note_any(&mut self, series: usize, kind: Kind, at: Moment) -> Result<()> {
        // Hyperparameters have no steps, and a later record may lack names of an earlier one.
        if kind == Kind::Hparams {
            return Ok(());
        }
        while self.tracks.len() <= series {
            push(&mut self.tracks, Vec::new())?;
        }
        let tracks = &mut self.tracks[series];
        let place = tracks.partition_point(|track| track.session < at.session);
        if tracks.get(place).is_none_or(|t| t.session != at.session) {
            let track = Track {
                session: at.session,
                last: at.step,
                lowest: at.step,
                cuts: Cuts::default(),
                replaced_from: None,
            };
            push(tracks, track)?;
            tracks[place..].rotate_right(1);
        }
        let track = &mut tracks[place];
        track.lowest = track.lowest.min(at.step);
        let goes_back = at.step < mem::replace(&mut track.last, at.step);
        if !goes_back || self.sessions.all[at.session].is_settled {
            return Ok(());
        }
        // The Monitor's records of one step belong together, however late the last one comes.
        let step = at.step + i64::from(kind == Kind::Tallyboard);
        track.cuts.add(Moment { step, ..at })
    }

    pub fn into_verdict(self) -> Result<Verdict> {
        let (sessions, mut tracks) = (self.sessions.all, self.tracks);
        let spans = spans_of(&sessions)?;
        for tracks in &mut tracks {
            find_replaced(tracks, &spans);
        }
        let purges = purges_of(&sessions, &spans)?;
        Ok(Verdict {
            sessions,
            purges,
            tracks,
        })
    }
}

/// Sessions that overlap, even through a third, are the workers of one job. Each job replaces the
/// points of the jobs before it, from its own lowest step on.
fn find_replaced(tracks: &mut [Track], spans: &[Span]) {
    tracks.sort_unstable_by_key(|track| spans[track.session].rank);
    let mut job: Option<Span> = None;
    // At first, `replaced_from` only marks the last track of each job but the last.
    for place in 0..tracks.len() {
        let mut span = spans[tracks[place].session];
        match job {
            Some(job) if span.follows(&job) => tracks[place - 1].replaced_from = Some(i64::MAX),
            Some(job) => span.end = span.end.max(job.end),
            None => {}
        }
        job = Some(span);
    }
    let (mut lowest, mut lowest_of_later_jobs) = (i64::MAX, None);
    for track in tracks.iter_mut().rev() {
        if track.replaced_from.is_some() {
            lowest_of_later_jobs = Some(lowest);
        }
        track.replaced_from = lowest_of_later_jobs;
        lowest = lowest.min(track.lowest);
    }
    tracks.sort_unstable_by_key(|track| track.session);
}

/// What the markers of other sessions do to one session.
#[derive(Debug)]
struct Purge {
    /// The lowest marker of the sessions that follow it.
    from: Option<i64>,
    /// The marker of a session that resumes it, with a clock that is a little behind.
    skewed: Option<Moment>,
}

fn purges_of(sessions: &[Session], spans: &[Span]) -> Result<Vec<Purge>> {
    // The sessions with markers in order, each with the lowest marker from there on.
    let mut marked = Vec::new();
    for (number, session) in sessions.iter().enumerate() {
        if let Some(step) = session.lowest_marker {
            push(&mut marked, (number, step))?;
        }
    }
    marked.sort_unstable_by_key(|&(number, _)| spans[number].rank);
    for place in (1..marked.len()).rev() {
        marked[place - 1].1 = marked[place - 1].1.min(marked[place].1);
    }
    try_collect(sessions.iter().zip(spans).map(|(session, span)| {
        let is_later = |other: usize| spans[other].rank > span.rank;
        let following = marked.partition_point(|&(n, _)| !is_later(n) || spans[n].start < span.end);
        let overlapping = marked[..following].last().map(|&(other, _)| other);
        let outliving = overlapping.filter(|&n| is_later(n) && spans[n].end > span.end);
        // A worker of the same job would have begun at the marker's step too.
        let resumes = |marker: &Moment| {
            session.first_step < Some(marker.step)
                && span.end <= marker.time + CLOCK_SKEW
                && !span.clock_is_behind
        };
        let marker = outliving.and_then(|other| sessions[other].opening_marker);
        Purge {
            from: marked.get(following).map(|&(_, step)| step),
            skewed: marker.filter(resumes),
        }
    }))
}

/// The fate of each point of a run.
#[derive(Debug)]
pub(super) struct Verdict {
    pub sessions: Vec<Session>,
    purges: Vec<Purge>,
    tracks: Vec<Vec<Track>>,
}

impl Verdict {
    /// Whether any point may be superseded. If not, there is no need to ask about each.
    pub fn may_supersede(&self) -> bool {
        let purged = |(session, purge): (&Session, &Purge)| {
            let is_reached = purge.from.is_some() && purge.from <= session.highest_step;
            is_reached || purge.skewed.is_some() || !session.markers.is_empty()
        };
        let replaced = |track: &Track| {
            !track.cuts.is_empty() || track.replaced_from.is_some_and(|from| from <= track.last)
        };
        // A settled session's last step need not be its highest.
        let is_merged = self.sessions.len() > 1 && self.sessions.iter().any(|s| s.is_settled);
        is_merged
            || self.sessions.iter().zip(&self.purges).any(purged)
            || self.tracks.iter().flatten().any(replaced)
    }

    pub fn fate(&self, series: usize, point: &Moment) -> Fate {
        // A file that changes between two passes can have sessions that the first did not see.
        let Some(purge) = self.purges.get(point.session) else {
            return Fate::Kept;
        };
        let reaches = |from: Option<i64>| from.is_some_and(|step| step <= point.step);
        let skewed = purge.skewed.filter(|marker| point.time <= marker.time);
        if reaches(purge.from)
            || reaches(skewed.map(|marker| marker.step))
            || self.sessions[point.session].markers.supersede(point)
        {
            return Fate::Purged;
        }
        let tracks = self.tracks.get(series).map_or(&[][..], Vec::as_slice);
        let found = tracks.binary_search_by_key(&point.session, |track| track.session);
        match found.map(|place| &tracks[place]) {
            Ok(t) if reaches(t.replaced_from) || t.cuts.supersede(point) => Fate::Replaced,
            _ => Fate::Kept,
        }
    }
}

/// The rule for a sink that keeps no points, and so reads a run more than once.
#[derive(Debug, Default)]
pub(super) struct Judge {
    history: History,
    verdict: Option<Verdict>,
    now: Moment,
}

impl Judge {
    /// Takes the next record, and says whether it begins a session.
    #[inline(always)]
    pub fn see(&mut self, record: &Record) -> Result<bool> {
        let sessions = &mut self.history.sessions;
        let before = sessions.all.len();
        self.now = sessions.see(record, self.now.position + 1)?;
        Ok(sessions.all.len() > before)
    }

    /// The fate of a value of that record. In the first pass, all are kept.
    #[inline(always)]
    pub fn fate(&mut self, series: usize, kind: Kind) -> Result<Fate> {
        match &self.verdict {
            Some(verdict) => Ok(verdict.fate(series, &self.now)),
            None => (self.history.note(series, kind, &self.now)).map(|()| Fate::Kept),
        }
    }

    /// Ends a pass. The next must get the same records in the same order.
    pub fn rewind(&mut self) -> Result<&Verdict> {
        let history = mem::take(&mut self.history);
        self.now = Moment::default();
        let verdict = match self.verdict.take() {
            Some(verdict) => verdict,
            None => history.into_verdict()?,
        };
        Ok(self.verdict.insert(verdict))
    }

    /// `None` in the first pass.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.verdict.as_ref()
    }
}
