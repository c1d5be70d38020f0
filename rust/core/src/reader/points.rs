//! Decodes a value, whichever form it has.

use super::buckets::Buckets;
use super::catalog::Kind;
use super::room::require_room;
use crate::Result;
use crate::format::hparams::HparamsView;
use crate::format::tensor::{TensorView, Unusable};
use crate::format::views::{PayloadView, ValueView};
use crate::format::wire;
use crate::histogram::Histogram;

/// What a row of a kind other than scalars holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Point {
    /// A histogram of whole counts between ascending edges.
    Histogram(Box<Histogram>),
    /// Any other histogram: the left edge, right edge and count of each bucket.
    Buckets(Vec<[f64; 3]>),
    /// A PNG, GIF or JPEG file, or a record of the Monitor.
    Bytes(Vec<u8>),
    /// Text, which may not be valid UTF-8.
    Text(Vec<u8>),
    /// Hyperparameters: a well-formed `Struct`, for [`crate::format::hparams::members`].
    Hparams(Vec<u8>),
}

/// A value that is known to be usable. It borrows all of its data from the record.
pub(super) enum Decoded<'a> {
    Number(f64),
    Histogram(Buckets<'a>),
    Image(&'a [u8]),
    /// Images, texts or the Monitor's records.
    Strings(Kind, TensorView<'a>),
    Hparams(HparamsView<'a>),
    /// Of a kind that is only passed on.
    Opaque,
}

#[inline(always)]
pub(super) fn decode<'a>(kind: Kind, value: &ValueView<'a>) -> Result<Decoded<'a>, Unusable> {
    match value.payload {
        PayloadView::Scalar(number) => Ok(Decoded::Number(number.into())),
        _ => decode_message(kind, value),
    }
}

fn decode_message<'a>(kind: Kind, value: &ValueView<'a>) -> Result<Decoded<'a>, Unusable> {
    let tensor = match value.payload {
        PayloadView::Tensor(tensor) => TensorView::parse(tensor)?,
        PayloadView::Histogram(record) => return Buckets::legacy(record).map(Decoded::Histogram),
        PayloadView::Image(image) => {
            return Ok(Decoded::Image(wire::last(image, 4)?.unwrap_or_default()));
        }
        _ => TensorView::default(),
    };
    Ok(match kind {
        Kind::Scalar => {
            let mut only = f64::NAN;
            tensor.for_each_number(|number| only = number)?;
            if tensor.len != 1 {
                return Err(Unusable("a scalar's tensor does not have one element"));
            }
            Decoded::Number(only)
        }
        Kind::Histogram => Decoded::Histogram(Buckets::of_tensor(tensor)?),
        Kind::Image | Kind::Text | Kind::Tallyboard => {
            tensor.strings().map(|_| Decoded::Strings(kind, tensor))?
        }
        Kind::Hparams => {
            let content = value.metadata().unwrap_or_default().content;
            Decoded::Hparams(HparamsView::parse(content)?)
        }
        Kind::Audio | Kind::Other => Decoded::Opaque,
    })
}

impl Decoded<'_> {
    /// Gives `take` a point for each image or string in the value. A number has none.
    pub fn for_each_point(self, mut take: impl FnMut(Point) -> Result<()>) -> Result<()> {
        let copied = |bytes: &[u8]| require_room(bytes.len()).map(|()| bytes.to_vec());
        match self {
            Self::Histogram(buckets) => take(match buckets.to_histogram()? {
                Some(histogram) => Point::Histogram(histogram.into()),
                None => Point::Buckets(buckets.to_rows()?),
            }),
            Self::Image(file) => take(Point::Bytes(copied(file)?)),
            Self::Strings(kind, tensor) => {
                let point = if kind == Kind::Text {
                    Point::Text
                } else {
                    Point::Bytes
                };
                // The first two strings of images are their width and height.
                let skipped = if kind == Kind::Image { 2 } else { 0 };
                let mut strings = tensor.strings().into_iter().flatten().skip(skipped);
                strings.try_for_each(|string| take(point(copied(string)?)))
            }
            Self::Hparams(data) => match data.session {
                Some(session) => take(Point::Hparams(copied(session)?)),
                None => Ok(()),
            },
            Self::Number(_) | Self::Opaque => Ok(()),
        }
    }
}
