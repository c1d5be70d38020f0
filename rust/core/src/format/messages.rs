//! The protobuf messages of the frequent summaries, with TensorBoard's field numbers.
//!
//! Only the fields that are written are declared. Rare summaries arrive already encoded.
#![expect(
    missing_docs,
    reason = "the fields are those of TensorBoard's .proto files"
)]

pub use prost::bytes::Bytes;
use prost::{Message, Oneof};

use super::record::{self, Body};
use super::tensor::{DT_DOUBLE, DT_FLOAT, DT_STRING};
use crate::{Error, Result};

/// One record of an event file.
#[derive(Clone, PartialEq, Message)]
pub struct Event {
    #[prost(double, tag = "1")]
    pub wall_time: f64,
    #[prost(int64, tag = "2")]
    pub step: i64,
    #[prost(oneof = "What", tags = "3, 5, 7")]
    pub what: Option<What>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum What {
    #[prost(string, tag = "3")]
    FileVersion(String),
    #[prost(message, tag = "5")]
    Summary(Summary),
    #[prost(message, tag = "7")]
    SessionLog(SessionLog),
}

#[derive(Clone, PartialEq, Message)]
pub struct SessionLog {
    #[prost(int32, tag = "1")]
    pub status: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Summary {
    /// A repeated field of which one entry is written: many scripts read only the first.
    #[prost(message, optional, tag = "1")]
    pub value: Option<Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Value {
    #[prost(string, tag = "1")]
    pub tag: String,
    #[prost(oneof = "Payload", tags = "2, 4, 5, 8")]
    pub payload: Option<Payload>,
    #[prost(message, optional, tag = "9")]
    pub metadata: Option<SummaryMetadata>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Payload {
    #[prost(float, tag = "2")]
    Scalar(f32),
    #[prost(message, tag = "4")]
    Image(Image),
    #[prost(message, tag = "5")]
    Histogram(HistogramProto),
    #[prost(message, tag = "8")]
    Tensor(TensorProto),
}

#[derive(Clone, PartialEq, Message)]
pub struct Image {
    #[prost(int32, tag = "1")]
    pub height: i32,
    #[prost(int32, tag = "2")]
    pub width: i32,
    #[prost(int32, tag = "3")]
    pub colorspace: i32,
    /// Shared with the caller, so that a large file is not copied once more.
    #[prost(bytes = "bytes", tag = "4")]
    pub encoded_image_string: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct HistogramProto {
    #[prost(double, tag = "1")]
    pub min: f64,
    #[prost(double, tag = "2")]
    pub max: f64,
    #[prost(double, tag = "3")]
    pub num: f64,
    #[prost(double, tag = "4")]
    pub sum: f64,
    #[prost(double, tag = "5")]
    pub sum_squares: f64,
    #[prost(double, repeated, tag = "6")]
    pub bucket_limit: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    pub bucket: Vec<f64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorProto {
    #[prost(int32, tag = "1")]
    pub dtype: i32,
    #[prost(message, optional, tag = "2")]
    pub tensor_shape: Option<TensorShape>,
    #[prost(float, repeated, tag = "5")]
    pub float_val: Vec<f32>,
    #[prost(double, repeated, tag = "6")]
    pub double_val: Vec<f64>,
    #[prost(bytes = "vec", repeated, tag = "8")]
    pub string_val: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorShape {
    #[prost(message, repeated, tag = "2")]
    pub dim: Vec<Dim>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dim {
    #[prost(int64, tag = "1")]
    pub size: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct SummaryMetadata {
    #[prost(message, optional, tag = "1")]
    pub plugin_data: Option<PluginData>,
    #[prost(string, tag = "2")]
    pub display_name: String,
    #[prost(string, tag = "3")]
    pub summary_description: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct PluginData {
    #[prost(string, tag = "1")]
    pub plugin_name: String,
}

pub(super) const SESSION_START: i32 = 1;

impl Event {
    /// An event with one summary value.
    pub fn of_value(value: Value, step: i64, wall_time: f64) -> Result<Self> {
        Self::check_wall_time(wall_time)?;
        let value = Some(value);
        Ok(Self::of(What::Summary(Summary { value }), step, wall_time))
    }

    /// Refuses NaN, at which TensorBoard gives up on the rest of a file, and infinities.
    pub fn check_wall_time(wall_time: f64) -> Result<()> {
        if wall_time.is_finite() {
            return Ok(());
        }
        let message = format!("walltime must be finite, not {wall_time}");
        Err(Error::invalid(message))
    }

    pub(crate) fn file_version(step: i64, wall_time: f64) -> Self {
        Self::of(What::FileVersion("brain.Event:2".into()), step, wall_time)
    }

    /// Tells readers to drop what they have from `step` on.
    pub(crate) fn restart(step: i64, wall_time: f64) -> Self {
        let status = SESSION_START;
        Self::of(What::SessionLog(SessionLog { status }), step, wall_time)
    }

    fn of(what: What, step: i64, wall_time: f64) -> Self {
        let what = Some(what);
        Self {
            wall_time,
            step,
            what,
        }
    }
}

impl Body for Event {
    fn size(&self) -> usize {
        self.encoded_len()
    }

    fn write_to(&self, buffer: &mut Vec<u8>) {
        self.encode_raw(buffer);
    }
}

impl Value {
    /// A scalar in the form that every reader files under scalars.
    pub fn scalar(tag: String, value: f64) -> Self {
        Self::plain(tag, Payload::Scalar(value as f32))
    }

    /// A scalar with a name and a description for the dashboard.
    pub fn described_scalar(tag: String, value: f64, name: String, description: String) -> Self {
        let metadata = Some(SummaryMetadata {
            plugin_data: None,
            display_name: name,
            summary_description: description,
        });
        Self {
            metadata,
            ..Self::scalar(tag, value)
        }
    }

    /// A scalar as a tensor of rank zero: torch's `new_style`.
    pub fn tensor_scalar(tag: String, value: f64, double_precision: bool) -> Self {
        let mut tensor = TensorProto::default();
        if double_precision {
            (tensor.dtype, tensor.double_val) = (DT_DOUBLE, vec![value]);
        } else {
            (tensor.dtype, tensor.float_val) = (DT_FLOAT, vec![value as f32]);
        }
        Self::for_plugin(tag, "scalars", tensor)
    }

    /// Text for the text dashboard.
    pub fn text(tag: String, text: &str) -> Result<Self> {
        record::check_size(text.len())?;
        let mut copy = String::new();
        copy.try_reserve_exact(text.len())
            .map_err(|_| Error::OutOfMemory(text.len()))?;
        copy.push_str(text);
        let dim = vec![Dim { size: 1 }];
        let tensor = TensorProto {
            dtype: DT_STRING,
            tensor_shape: Some(TensorShape { dim }),
            string_val: vec![copy.into_bytes()],
            ..TensorProto::default()
        };
        Ok(Self::for_plugin(tag, "text", tensor))
    }

    /// A PNG or GIF file.
    pub fn image(tag: String, image: Image) -> Self {
        Self::plain(tag, Payload::Image(image))
    }

    /// A histogram. Unequal lengths are refused: they stop TensorBoard from loading any run.
    pub fn histogram(tag: String, histogram: HistogramProto) -> Result<Self> {
        let (limits, counts) = (histogram.bucket_limit.len(), histogram.bucket.len());
        if limits != counts {
            let message = format!("{limits} bucket limits do not match {counts} bucket counts");
            return Err(Error::invalid(message));
        }
        Ok(Self::plain(tag, Payload::Histogram(histogram)))
    }

    fn plain(tag: String, payload: Payload) -> Self {
        Self {
            tag,
            payload: Some(payload),
            metadata: None,
        }
    }

    fn for_plugin(tag: String, plugin: &str, tensor: TensorProto) -> Self {
        let plugin_name = plugin.into();
        let plugin_data = Some(PluginData { plugin_name });
        Self {
            metadata: Some(SummaryMetadata {
                plugin_data,
                ..SummaryMetadata::default()
            }),
            ..Self::plain(tag, Payload::Tensor(tensor))
        }
    }
}
