//! Decodes a value, whichever form it has.

use prost::Message;

use super::buckets::Buckets;
use super::catalog::Kind;
use crate::format::hparams::{HparamsData, Struct};
use crate::format::messages::{Image, TensorProto};
use crate::format::tensor::Unusable;
use crate::format::views::{PayloadView, ValueView};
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
    /// Text. Bytes that are not UTF-8 are replaced.
    Text(String),
    /// Hyperparameters by name.
    Hparams(Struct),
}

pub(super) enum Decoded {
    Number(f64),
    Histogram(Buckets),
    Bytes(Vec<Vec<u8>>),
    Texts(Vec<Vec<u8>>),
    Hparams(HparamsData),
    /// Of a kind that is only passed on.
    Opaque,
}

#[inline(always)]
pub(super) fn decode(kind: Kind, value: &ValueView) -> Result<Decoded, Unusable> {
    match value.payload {
        PayloadView::Scalar(number) => Ok(Decoded::Number(number.into())),
        _ => decode_message(kind, value),
    }
}

fn decode_message(kind: Kind, value: &ValueView) -> Result<Decoded, Unusable> {
    let tensor: TensorProto = match value.payload {
        PayloadView::Tensor(tensor) => parse(tensor)?,
        PayloadView::Histogram(histogram) => {
            return Buckets::legacy(parse(histogram)?).map(Decoded::Histogram);
        }
        PayloadView::Image(image) => {
            let file = parse::<Image>(image)?.encoded_image_string;
            return Ok(Decoded::Bytes(vec![file.into()]));
        }
        _ => TensorProto::default(),
    };
    Ok(match kind {
        Kind::Scalar => match tensor.numbers()?[..] {
            [number] => Decoded::Number(number),
            _ => return Err("a scalar's tensor does not have one element"),
        },
        Kind::Histogram => Decoded::Histogram(Buckets::of_tensor(&tensor)?),
        // The first two strings are the width and the height.
        Kind::Image => Decoded::Bytes(tensor.into_strings()?.into_iter().skip(2).collect()),
        Kind::Tallyboard => Decoded::Bytes(tensor.into_strings()?),
        Kind::Text => Decoded::Texts(tensor.into_strings()?),
        Kind::Hparams => Decoded::Hparams(parse(value.metadata().unwrap_or_default().content)?),
        Kind::Audio | Kind::Other => Decoded::Opaque,
    })
}

fn parse<M: Message + Default>(encoded: &[u8]) -> Result<M, Unusable> {
    M::decode(encoded).map_err(|_| "the value is not valid protobuf")
}

impl Decoded {
    /// A point for each image or string in the value. A number has none.
    pub fn into_points(self) -> Vec<Point> {
        let text = |bytes: Vec<u8>| Point::Text(String::from_utf8_lossy(&bytes).into_owned());
        match self {
            Self::Histogram(buckets) => vec![buckets.into_point()],
            Self::Bytes(files) => files.into_iter().map(Point::Bytes).collect(),
            Self::Texts(texts) => texts.into_iter().map(text).collect(),
            Self::Hparams(data) => Vec::from_iter(data.session_start_info.map(Point::Hparams)),
            Self::Number(_) | Self::Opaque => Vec::new(),
        }
    }
}
