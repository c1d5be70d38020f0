//! The messages that the hyperparameter dashboard keeps in a value's metadata. Nothing is copied.

use super::wire::{self, Malformed, Wire};

/// Protobuf's own readers refuse deeper nesting: 100 messages, and two or three make a level.
const DEEPEST: usize = 50;

/// An `HParamsPluginData` whose parts below are all well-formed.
#[derive(Clone, Copy, Debug, Default)]
pub struct HparamsView<'a> {
    experiment: Option<&'a [u8]>,
    /// A `SessionStartInfo`. Its first field is that of a `Struct`, so it has [`members`].
    pub session: Option<&'a [u8]>,
}

/// A `google.protobuf.Value`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are those of JSON")]
pub enum Json<'a> {
    Null,
    Number(f64),
    Text(&'a str),
    Bool(bool),
    /// For [`members`].
    Struct(&'a [u8]),
    /// For [`items`].
    List(&'a [u8]),
}

impl<'a> HparamsView<'a> {
    /// Parses and checks a plugin's content.
    pub fn parse(content: &'a [u8]) -> Result<Self, Malformed> {
        let view = Self {
            experiment: wire::last(content, 2)?,
            session: wire::last(content, 3)?,
        };
        names_in(view.experiment.unwrap_or_default()).try_for_each(|name| name.map(drop))?;
        Json::Struct(view.session.unwrap_or_default()).check(DEEPEST)?;
        Ok(view)
    }

    /// The hyperparameters that an experiment record names. `None` for any other record.
    pub fn experiment_columns(&self) -> Option<impl Iterator<Item = &'a str>> {
        Some(names_in(self.experiment?).flatten())
    }
}

fn names_in(experiment: &[u8]) -> impl Iterator<Item = Result<&str, Malformed>> {
    wire::repeated(experiment, 4).map(|info| name_of(info?))
}

fn name_of(message: &[u8]) -> Result<&str, Malformed> {
    wire::text(wire::last(message, 1)?.unwrap_or_default())
}

/// The names and values in a `Struct`.
pub fn members(encoded: &[u8]) -> impl Iterator<Item = Result<(&str, Json<'_>), Malformed>> {
    wire::repeated(encoded, 1).map(|entry| {
        let value = wire::last(entry?, 2)?.unwrap_or_default();
        Ok((name_of(entry?)?, Json::parse(value)?))
    })
}

/// The values in a `ListValue`.
pub fn items(encoded: &[u8]) -> impl Iterator<Item = Result<Json<'_>, Malformed>> {
    wire::repeated(encoded, 1).map(|item| Json::parse(item?))
}

impl<'a> Json<'a> {
    fn parse(encoded: &'a [u8]) -> Result<Self, Malformed> {
        wire::fields(encoded).try_fold(Self::Null, |earlier, field| {
            Ok(match field? {
                (2, Wire::Fixed64(bits)) => Self::Number(f64::from_bits(bits)),
                (3, Wire::Bytes(text)) => Self::Text(wire::text(text)?),
                (4, Wire::Varint(truth)) => Self::Bool(truth != 0),
                (5, Wire::Bytes(members)) => Self::Struct(members),
                (6, Wire::Bytes(items)) => Self::List(items),
                _ => earlier,
            })
        })
    }

    fn check(self, levels: usize) -> Result<(), Malformed> {
        let below = levels.checked_sub(1).ok_or(Malformed)?;
        match self {
            Self::Struct(all) => members(all).try_for_each(|member| member?.1.check(below)),
            Self::List(all) => items(all).try_for_each(|item| item?.check(below)),
            _ => Ok(()),
        }
    }
}
