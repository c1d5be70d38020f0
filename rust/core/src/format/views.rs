//! An event and its values, borrowed from a record. Payloads stay encoded until someone wants them.

use super::messages::SESSION_START;
use super::wire::{self, Malformed, Wire, key, take_field, text};
use crate::Result;

/// What an event is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose<'a> {
    /// It starts a file, and gives the format's version.
    Version(&'a str),
    /// It has summary values.
    Summary,
    /// A purge marker: what was logged before, from this step on, is void.
    Restart,
    /// A graph, a log message, or nothing.
    Other,
}

/// An `Event`, apart from its values.
#[derive(Clone, Copy, Debug)]
pub struct EventView<'a> {
    /// The whole message.
    pub encoded: &'a [u8],
    /// Seconds since 1970; zero if absent.
    pub wall_time: f64,
    /// Zero if absent.
    pub step: i64,
    /// What it is for.
    pub purpose: Purpose<'a>,
}

/// The data of a value. The messages are those of [`super::messages`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PayloadView<'a> {
    /// The value has at most metadata.
    Absent,
    /// `simple_value`.
    Scalar(f32),
    /// An encoded `HistogramProto`.
    Histogram(&'a [u8]),
    /// An encoded `Image`.
    Image(&'a [u8]),
    /// A sound.
    Audio,
    /// An encoded `TensorProto`, whose meaning the tag's metadata gives.
    Tensor(&'a [u8]),
}

/// A `Summary.Value`.
#[derive(Clone, Copy, Debug)]
pub struct ValueView<'a> {
    /// The whole message.
    pub encoded: &'a [u8],
    /// The tag, or for a very old tensor the name of its node.
    pub tag: &'a str,
    /// The data.
    pub payload: PayloadView<'a>,
    /// Encoded, which keeps the view small.
    metadata: &'a [u8],
}

/// A `SummaryMetadata`.
#[derive(Clone, Copy, Debug, Default)]
pub struct MetadataView<'a> {
    /// The whole message.
    pub encoded: &'a [u8],
    /// The dashboard that the tag is for.
    pub plugin: &'a str,
    /// A message of that plugin's own.
    pub content: &'a [u8],
    /// Unknown (0), scalar (1), tensor (2) or a sequence of files (3).
    pub data_class: u64,
}

/// Why a record gives no event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unparsed {
    /// It is not an `Event`.
    Malformed,
    /// There is no memory for its list of values.
    OutOfMemory,
}

impl From<Malformed> for Unparsed {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

impl<'a> EventView<'a> {
    /// Parses an event, and puts its values in place of what `values` held.
    #[inline(always)]
    pub fn parse(encoded: &'a [u8], values: &mut Vec<ValueView<'a>>) -> Result<Self, Unparsed> {
        values.clear();
        match Self::plain_scalar(encoded) {
            Some((event, value)) => {
                values.push(value);
                Ok(event)
            }
            None => Self::parse_fields(encoded, values),
        }
    }

    /// The commonest event, laid out as protobuf does it. This has none of the jump tables of the
    /// general parser, whose indirect jumps are slow.
    #[inline(always)]
    fn plain_scalar(encoded: &'a [u8]) -> Option<(Self, ValueView<'a>)> {
        let (time, mut rest) = encoded.strip_prefix(&[key(1, 1)])?.split_first_chunk()?;
        let mut step = 0;
        if let Some(after) = rest.strip_prefix(&[key(2, 0)]) {
            rest = after;
            step = wire::take_varint(&mut rest).ok()? as i64;
        }
        let value = only_field(1, only_field(5, rest)?)?;
        let (tag, &[number_key, ref number @ ..]) = value.split_last_chunk::<5>()?;
        let event = Self {
            encoded,
            wall_time: f64::from_le_bytes(*time),
            step,
            purpose: Purpose::Summary,
        };
        let value = ValueView {
            encoded: value,
            tag: text(only_field(1, tag)?).ok()?,
            payload: PayloadView::Scalar(f32::from_le_bytes(*number)),
            metadata: &[],
        };
        (number_key == key(2, 5)).then_some((event, value))
    }

    fn parse_fields(encoded: &'a [u8], values: &mut Vec<ValueView<'a>>) -> Result<Self, Unparsed> {
        let (mut wall_time, mut step, mut purpose) = (0.0, 0, Purpose::Other);
        let mut rest = encoded;
        while !rest.is_empty() {
            match take_field(&mut rest)? {
                (1, Wire::Fixed64(bits)) => wall_time = f64::from_bits(bits),
                (2, Wire::Varint(number)) => step = number as i64,
                (5, Wire::Bytes(mut summary)) => {
                    purpose = Purpose::Summary;
                    while !summary.is_empty() {
                        if let (1, Wire::Bytes(value)) = take_field(&mut summary)? {
                            values.try_reserve(1).map_err(|_| Unparsed::OutOfMemory)?;
                            values.push(ValueView::parse(value)?);
                        }
                    }
                }
                (number @ 3..=9, Wire::Bytes(message)) => {
                    values.clear();
                    purpose = rare_purpose(number, message)?;
                }
                (10, Wire::Bytes(source)) => check_texts(source, &[1])?,
                _ => {}
            }
        }
        Ok(Self {
            encoded,
            wall_time,
            step,
            purpose,
        })
    }

    /// The program that a header names as its writer.
    pub fn writer(&self) -> Option<&'a str> {
        let source = wire::last(self.encoded, 10).ok()??;
        text(wire::last(source, 1).ok()??).ok()
    }

    /// This event with another time, and with `values`, which are encoded, as its summary.
    pub fn edited(&self, wall_time: f64, values: &[impl AsRef<[u8]>]) -> Result<Vec<u8>> {
        let mut event = vec![key(1, 1)];
        event.extend(wall_time.to_le_bytes());
        wire::put_others(&mut event, self.encoded, &[1, 5])?;
        if self.purpose == Purpose::Summary {
            let mut summary = Vec::new();
            for value in values {
                wire::put_bytes(&mut summary, 1, value.as_ref())?;
            }
            wire::put_bytes(&mut event, 5, &summary)?;
        }
        Ok(event)
    }
}

/// Whether this version makes TensorBoard's Python readers trust markers, not the order of steps.
pub(crate) fn is_current(version: &str) -> bool {
    let number = version.rsplit("brain.Event:").next();
    number.is_some_and(|number| number.parse().is_ok_and(|number: f64| number >= 2.0))
}

/// The contents of a message that has nothing but one short field of this number.
#[inline(always)]
fn only_field(number: u8, message: &[u8]) -> Option<&[u8]> {
    let (&[first, size], contents) = message.split_first_chunk()?;
    let fits = size < 0x80 && usize::from(size) == contents.len();
    (first == key(number, 2) && fits).then_some(contents)
}

#[cold]
fn rare_purpose(number: u32, mut message: &[u8]) -> Result<Purpose<'_>, Malformed> {
    match number {
        3 => return text(message).map(Purpose::Version),
        6 => check_texts(message, &[2])?,
        7 => {
            check_texts(message, &[2, 3])?;
            while !message.is_empty() {
                if take_field(&mut message)? == (1, Wire::Varint(SESSION_START as u64)) {
                    return Ok(Purpose::Restart);
                }
            }
        }
        8 => check_texts(message, &[1])?,
        _ => {}
    }
    Ok(Purpose::Other)
}

impl<'a> ValueView<'a> {
    #[inline(always)]
    fn parse(encoded: &'a [u8]) -> Result<Self, Malformed> {
        let (mut tag, mut node, mut payload, mut metadata) = ("", "", PayloadView::Absent, &[][..]);
        let mut rest = encoded;
        while !rest.is_empty() {
            match take_field(&mut rest)? {
                (1, Wire::Bytes(bytes)) => tag = text(bytes)?,
                (2, Wire::Fixed32(bits)) => payload = PayloadView::Scalar(f32::from_bits(bits)),
                (4, Wire::Bytes(image)) => payload = PayloadView::Image(image),
                (5, Wire::Bytes(histogram)) => payload = PayloadView::Histogram(histogram),
                (6, Wire::Bytes(audio)) => {
                    check_texts(audio, &[5])?;
                    payload = PayloadView::Audio;
                }
                (7, Wire::Bytes(bytes)) => node = text(bytes)?,
                (8, Wire::Bytes(tensor)) => payload = PayloadView::Tensor(tensor),
                (9, Wire::Bytes(bytes)) => metadata = MetadataView::parse(bytes)?.encoded,
                _ => {}
            }
        }
        Ok(Self {
            encoded,
            tag: if tag.is_empty() { node } else { tag },
            payload,
            metadata,
        })
    }

    /// The metadata, if it names a plugin or a class of data.
    #[inline(always)]
    pub fn metadata(&self) -> Option<MetadataView<'a>> {
        if self.metadata.is_empty() {
            return None;
        }
        let view = MetadataView::parse(self.metadata).ok()?;
        (!view.plugin.is_empty() || view.data_class != 0).then_some(view)
    }

    /// This value under `tag`, and with other metadata if that is given.
    pub fn edited(&self, tag: &str, metadata: Option<&[u8]>) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        wire::put_bytes(&mut value, 1, tag.as_bytes())?;
        let replaced: &[u32] = if metadata.is_some() { &[1, 9] } else { &[1] };
        wire::put_others(&mut value, self.encoded, replaced)?;
        if let Some(metadata) = metadata {
            wire::put_bytes(&mut value, 9, metadata)?;
        }
        Ok(value)
    }
}

impl<'a> MetadataView<'a> {
    fn parse(encoded: &'a [u8]) -> Result<Self, Malformed> {
        let mut view = Self {
            encoded,
            ..Self::default()
        };
        let mut rest = encoded;
        while !rest.is_empty() {
            match take_field(&mut rest)? {
                (1, Wire::Bytes(mut plugin)) => {
                    while !plugin.is_empty() {
                        match take_field(&mut plugin)? {
                            (1, Wire::Bytes(name)) => view.plugin = text(name)?,
                            (2, Wire::Bytes(content)) => view.content = content,
                            _ => {}
                        }
                    }
                }
                (2 | 3, Wire::Bytes(description)) => drop(text(description)?),
                (4, Wire::Varint(class)) => view.data_class = class,
                _ => {}
            }
        }
        Ok(view)
    }
}

/// Checks a message that we have no use for: protobuf refuses the whole event if it is malformed.
fn check_texts(mut message: &[u8], texts: &[u32]) -> Result<(), Malformed> {
    while !message.is_empty() {
        if let (number, Wire::Bytes(bytes)) = take_field(&mut message)?
            && texts.contains(&number)
        {
            text(bytes)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::record::Body;
    use crate::format::scalar::ScalarEvent;

    #[test]
    fn the_shortcut_agrees_with_the_general_parser_whichever_byte_changes() {
        let (wall_time, step, tag, value) = (1.5, 300, "loss", 0.25);
        let mut usual = Vec::new();
        ScalarEvent {
            wall_time,
            step,
            tag,
            value,
        }
        .write_to(&mut usual);
        assert!(EventView::plain_scalar(&usual).is_some());
        for place in 0..usual.len() {
            for byte in 0..=u8::MAX {
                let mut changed = usual.clone();
                changed[place] = byte;
                if let Some((event, value)) = EventView::plain_scalar(&changed) {
                    let mut values = Vec::new();
                    let general = EventView::parse_fields(&changed, &mut values).unwrap();
                    // As text, since NaN is unequal to itself.
                    assert_eq!(
                        format!("{event:?}[{value:?}]"),
                        format!("{general:?}{values:?}")
                    );
                }
            }
        }
    }
}
