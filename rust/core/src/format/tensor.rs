//! The elements of a `TensorProto`, wherever its writer put them. Nothing is copied.

use half::{bf16, f16};

use super::wire::{self, Malformed, Number, Wire};

pub(crate) const DT_FLOAT: i32 = 1;
pub(super) const DT_DOUBLE: i32 = 2;
const DT_INT32: i32 = 3;
const DT_UINT8: i32 = 4;
const DT_INT16: i32 = 5;
const DT_INT8: i32 = 6;
pub(super) const DT_STRING: i32 = 7;
const DT_INT64: i32 = 9;
const DT_BOOL: i32 = 10;
const DT_BFLOAT16: i32 = 14;
const DT_UINT16: i32 = 17;
const DT_HALF: i32 = 19;
const DT_UINT32: i32 = 22;
const DT_UINT64: i32 = 23;

const STRING_FIELD: u32 = 8;

/// Why a well-formed record's value cannot be what it claims to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unusable(pub &'static str);

impl From<Malformed> for Unusable {
    fn from(_: Malformed) -> Self {
        Self("the value is not valid protobuf")
    }
}

const WRONG_SIZE: Unusable = Unusable("the tensor's shape does not fit its data");

/// A tensor whose shape has been read.
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorView<'a> {
    encoded: &'a [u8],
    /// The elements, if they are packed and not listed.
    content: &'a [u8],
    /// One of TensorFlow's `DataType`s.
    pub dtype: i32,
    /// How many dimensions it has.
    pub rank: usize,
    /// The size of the last dimension.
    pub columns: usize,
    /// How many elements the shape asks for. The data may not have them.
    pub len: usize,
}

/// How a type of number is stored: the field that lists it, that field's encoding, the bytes of a
/// packed element, and what an element's bits mean.
type Storage = (u32, Number, usize, fn(u64) -> f64);

impl<'a> TensorView<'a> {
    /// Reads the type and the shape.
    pub fn parse(encoded: &'a [u8]) -> Result<Self, Unusable> {
        let mut tensor = Self {
            encoded,
            len: 1,
            ..Self::default()
        };
        for field in wire::fields(encoded) {
            match field? {
                (1, Wire::Varint(dtype)) => tensor.dtype = dtype as i32,
                (2, Wire::Bytes(shape)) => {
                    wire::repeated(shape, 2).try_for_each(|dim| tensor.add_dimension(dim?))?;
                }
                (4, Wire::Bytes(content)) => tensor.content = content,
                _ => {}
            }
        }
        Ok(tensor)
    }

    fn add_dimension(&mut self, dim: &[u8]) -> Result<(), Unusable> {
        let mut size = 0;
        wire::for_each_number(dim, 1, Number::Varint, |bits| size = bits as i64)?;
        self.columns = usize::try_from(size).map_err(|_| WRONG_SIZE)?;
        self.len = self.len.checked_mul(self.columns).ok_or(WRONG_SIZE)?;
        self.rank += 1;
        Ok(())
    }

    /// Visits the elements of a tensor of real numbers, in row-major order. It may visit some
    /// before it finds a fault.
    pub fn for_each_number(&self, mut visit: impl FnMut(f64)) -> Result<(), Unusable> {
        let (field, encoding, width, number) = self.storage()?;
        if !self.content.is_empty() {
            if Some(self.content.len()) != self.len.checked_mul(width) {
                return Err(WRONG_SIZE);
            }
            let bits = |bytes: &[u8]| bytes.iter().rfold(0, |high, &b| high << 8 | u64::from(b));
            (self.content.chunks(width)).for_each(|bytes| visit(number(bits(bytes))));
            return Ok(());
        }
        let (mut listed, mut last) = (0, 0.0);
        wire::for_each_number(self.encoded, field, encoding, |bits| {
            (listed, last) = (listed + 1, number(bits));
            visit(last);
        })?;
        (0..self.missing(listed, 0)?).for_each(|_| visit(last));
        Ok(())
    }

    /// The elements of a tensor of strings, in row-major order.
    pub fn strings(self) -> Result<impl Iterator<Item = &'a [u8]>, Unusable> {
        if self.dtype != DT_STRING {
            return Err(Unusable("the tensor does not hold strings"));
        }
        let listed = || wire::repeated(self.encoded, STRING_FIELD).flatten();
        let (count, last) = listed().fold((0, &[][..]), |(count, _), last| (count + 1, last));
        if count == 0 && self.len > 0 {
            return Err(WRONG_SIZE);
        }
        let missing = self.missing(count, last.len())?;
        Ok(listed().chain(std::iter::repeat_n(last, missing)))
    }

    /// How often the last listed element is repeated to fill the shape. A few bytes could so ask
    /// for any amount of memory, and therefore get only about as much as they take themselves.
    fn missing(&self, listed: usize, bytes_in_last: usize) -> Result<usize, Unusable> {
        let most = (self.encoded.len() + size_of::<f64>()) / (bytes_in_last + size_of::<f64>());
        let missing = self.len.checked_sub(listed);
        missing.filter(|&missing| missing <= most).ok_or(WRONG_SIZE)
    }

    fn storage(&self) -> Result<Storage, Unusable> {
        use Number::{Fixed32, Fixed64, Varint};
        Ok(match self.dtype {
            DT_FLOAT => (5, Fixed32, 4, |bits| f32::from_bits(bits as u32).into()),
            DT_DOUBLE => (6, Fixed64, 8, f64::from_bits),
            DT_HALF => (13, Varint, 2, |bits| f16::from_bits(bits as u16).to_f64()),
            DT_BFLOAT16 => (13, Varint, 2, |bits| bf16::from_bits(bits as u16).to_f64()),
            DT_BOOL => (11, Varint, 1, |bits| (bits != 0).into()),
            DT_INT8 => (7, Varint, 1, |bits| (bits as i8).into()),
            DT_UINT8 => (7, Varint, 1, |bits| (bits as u8).into()),
            DT_INT16 => (7, Varint, 2, |bits| (bits as i16).into()),
            DT_UINT16 => (7, Varint, 2, |bits| (bits as u16).into()),
            DT_INT32 => (7, Varint, 4, |bits| (bits as i32).into()),
            DT_UINT32 => (16, Varint, 4, |bits| (bits as u32).into()),
            DT_INT64 => (10, Varint, 8, |bits| bits as i64 as f64),
            DT_UINT64 => (17, Varint, 8, |bits| bits as f64),
            _ => return Err(Unusable("the tensor does not hold real numbers")),
        })
    }
}
