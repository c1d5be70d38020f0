//! The tags of one run, and the kind of data in each value.

use std::collections::HashMap;
use std::sync::Arc;

use super::room::{push, require_room};
use crate::format::tensor::Unusable;
use crate::format::views::{MetadataView, PayloadView, ValueView};
use crate::{Error, Result};

/// Decides something about a tag, when a run first has it.
pub type Choose<T> = Box<dyn FnMut(&str) -> Result<T> + Send + Sync>;

/// A kind of data, in its legacy form or as a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Kind {
    Scalar,
    Histogram,
    Image,
    Audio,
    Text,
    Hparams,
    /// The Monitor's own records. Each is one string of bytes.
    Tallyboard,
    Other,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 8] = [
        Self::Scalar,
        Self::Histogram,
        Self::Image,
        Self::Audio,
        Self::Text,
        Self::Hparams,
        Self::Tallyboard,
        Self::Other,
    ];

    /// The name of its TensorBoard plugin.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalars",
            Self::Histogram => "histograms",
            Self::Image => "images",
            Self::Audio => "audio",
            Self::Text => "text",
            Self::Hparams => "hparams",
            Self::Tallyboard => "tallyboard",
            Self::Other => "other",
        }
    }

    /// The inverse of [`Self::name`].
    pub fn named(name: &str) -> Self {
        let found = Self::ALL.into_iter().find(|kind| kind.name() == name);
        found.unwrap_or(Self::Other)
    }

    /// An explicit class of data wins over the plugin's name.
    pub(super) fn declared_by(metadata: &MetadataView) -> Self {
        match (metadata.data_class, Self::named(metadata.plugin)) {
            (1, _) => Self::Scalar,
            (0, kind)
            | (2, kind @ (Self::Histogram | Self::Text | Self::Hparams | Self::Tallyboard))
            | (3, kind @ (Self::Image | Self::Audio)) => kind,
            _ => Self::Other,
        }
    }
}

/// The values of one tag and one kind that a reader leaves out, although their records are intact.
#[derive(Clone, Debug, PartialEq)]
pub struct LeftOut {
    /// Their tag.
    pub tag: Arc<str>,
    /// How many a restart superseded.
    pub superseded: u64,
    /// How many cannot be used, and what is wrong with the first.
    pub unusable: Option<(u64, Unusable)>,
}

/// The values of one tag and one kind, and what a sink knows about them.
pub(super) struct Series<T> {
    pub tag: Arc<str>,
    /// The same for all series of a tag, and counted from zero.
    pub tag_number: usize,
    pub kind: Kind,
    pub state: T,
    pub superseded: u64,
    refused: Option<(u64, Unusable)>,
}

impl<T> Series<T> {
    pub fn refuse(&mut self, reason: Unusable) {
        self.refused.get_or_insert((0, reason)).0 += 1;
    }
}

struct Tag {
    name: Arc<str>,
    /// What the first metadata says that the tag's tensors are.
    declared: Option<Kind>,
    /// Without metadata, the first legacy form says it.
    implied: Option<Kind>,
    series: [Option<usize>; Kind::ALL.len()],
    /// The tag that came after this one last time. Loops repeat, so that saves most hashing.
    follower: usize,
}

pub(super) struct Catalog<T> {
    pub series: Vec<Series<T>>,
    tags: Vec<Tag>,
    numbers: HashMap<Arc<str>, usize>,
    previous: usize,
}

impl<T> Default for Catalog<T> {
    fn default() -> Self {
        Self {
            series: Vec::new(),
            tags: Vec::new(),
            numbers: HashMap::new(),
            previous: 0,
        }
    }
}

impl<T> Catalog<T> {
    /// The number of the series that `value` belongs to. `start` gives the state of a new one.
    #[inline(always)]
    pub fn file(
        &mut self,
        value: &ValueView,
        start: impl FnOnce(Kind) -> Result<T>,
    ) -> Result<usize> {
        let tag_number = self.number_of(value.tag)?;
        let tag = &mut self.tags[tag_number];
        if tag.declared.is_none() {
            tag.declared = value.metadata().as_ref().map(Kind::declared_by);
        }
        let kind = match (legacy_kind(value.payload), value.payload) {
            (Some(kind), _) => {
                tag.implied.get_or_insert(kind);
                kind
            }
            (None, PayloadView::Absent) if tag.declared != Some(Kind::Hparams) => Kind::Other,
            (None, _) => tag.declared.or(tag.implied).unwrap_or(Kind::Other),
        };
        if let Some(number) = tag.series[kind as usize] {
            return Ok(number);
        }
        let series = Series {
            tag: Arc::clone(&tag.name),
            tag_number,
            kind,
            state: start(kind)?,
            superseded: 0,
            refused: None,
        };
        push(&mut self.series, series)?;
        Ok(*tag.series[kind as usize].insert(self.series.len() - 1))
    }

    /// Prepares for reading the same values again, which then go to the same series.
    pub fn rewind(&mut self) {
        for tag in &mut self.tags {
            (tag.declared, tag.implied) = (None, None);
        }
        for series in &mut self.series {
            (series.superseded, series.refused) = (0, None);
        }
    }

    pub fn left_out(&self) -> Result<Vec<LeftOut>> {
        let mut all = Vec::new();
        for series in &self.series {
            if series.superseded > 0 || series.refused.is_some() {
                let left_out = LeftOut {
                    tag: Arc::clone(&series.tag),
                    superseded: series.superseded,
                    unusable: series.refused,
                };
                push(&mut all, left_out)?;
            }
        }
        Ok(all)
    }

    #[inline(always)]
    fn number_of(&mut self, name: &str) -> Result<usize> {
        self.previous = match self.tags.get(self.previous) {
            Some(previous) if *self.tags[previous.follower].name == *name => previous.follower,
            _ => self.look_up(name)?,
        };
        Ok(self.previous)
    }

    fn look_up(&mut self, name: &str) -> Result<usize> {
        let number = self.numbers.get(name).copied().unwrap_or(self.tags.len());
        if number == self.tags.len() {
            let reserved = self.numbers.try_reserve(1);
            reserved
                .map_err(|_| Error::OutOfMemory(2 * number * size_of::<(Arc<str>, usize)>()))?;
            require_room(name.len())?;
            let name = Arc::from(name);
            let tag = Tag {
                name: Arc::clone(&name),
                declared: None,
                implied: None,
                series: Default::default(),
                follower: number,
            };
            push(&mut self.tags, tag)?;
            self.numbers.insert(name, number);
        }
        self.tags[self.previous].follower = number;
        Ok(number)
    }
}

/// The kind of a payload that needs no metadata.
#[inline(always)]
pub(super) fn legacy_kind(payload: PayloadView) -> Option<Kind> {
    match payload {
        PayloadView::Scalar(_) => Some(Kind::Scalar),
        PayloadView::Histogram(_) => Some(Kind::Histogram),
        PayloadView::Image(_) => Some(Kind::Image),
        PayloadView::Audio => Some(Kind::Audio),
        PayloadView::Absent | PayloadView::Tensor(_) => None,
    }
}
