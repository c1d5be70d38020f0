//! Protobuf's wire format: a message is a series of numbered fields, in any order.
//!
//! The reader walks the messages itself. Decoding them into structs would allocate for each event,
//! abort when memory runs out, and lose the unknown fields that an edited record must keep.

use crate::Result;
use crate::error::{try_extend, try_grow};

/// The bytes are not a protobuf message of the expected type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Malformed;

/// A field's contents, by wire type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire<'a> {
    /// An integer, a truth value or an enumeration.
    Varint(u64),
    /// The bits of a double.
    Fixed64(u64),
    /// Text, bytes, a message or packed numbers.
    Bytes(&'a [u8]),
    /// The bits of a float.
    Fixed32(u32),
}

/// Takes the first field off `message`, and returns its number and contents. Groups, which none of
/// TensorBoard's messages has, count as malformed.
#[inline(always)]
pub fn take_field<'a>(message: &mut &'a [u8]) -> Result<(u32, Wire<'a>), Malformed> {
    let key = u32::try_from(take_varint(message)?).map_err(|_| Malformed)?;
    let contents = match key & 7 {
        _ if key < 8 => return Err(Malformed),
        0 => Wire::Varint(take_varint(message)?),
        1 => Wire::Fixed64(u64::from_le_bytes(take_array(message)?)),
        2 => {
            let size = usize::try_from(take_varint(message)?).map_err(|_| Malformed)?;
            Wire::Bytes(message.split_off(..size).ok_or(Malformed)?)
        }
        5 => Wire::Fixed32(u32::from_le_bytes(take_array(message)?)),
        _ => return Err(Malformed),
    };
    Ok((key >> 3, contents))
}

/// The fields of `message`, up to and including the first fault.
pub(crate) fn fields(
    mut message: &[u8],
) -> impl Iterator<Item = Result<(u32, Wire<'_>), Malformed>> {
    std::iter::from_fn(move || {
        (!message.is_empty()).then(|| take_field(&mut message).inspect_err(|_| message = &[]))
    })
}

/// The contents of each field of this number that holds text, bytes or a message.
pub(crate) fn repeated(
    message: &[u8],
    field: u32,
) -> impl Iterator<Item = Result<&[u8], Malformed>> {
    fields(message).filter_map(move |found| match found {
        Ok((number, Wire::Bytes(bytes))) if number == field => Some(Ok(bytes)),
        Ok(_) => None,
        Err(fault) => Some(Err(fault)),
    })
}

/// The last of [`repeated`], which is the one that counts for a field that is not repeated.
pub(crate) fn last(message: &[u8], field: u32) -> Result<Option<&[u8]>, Malformed> {
    repeated(message, field).last().transpose()
}

/// How a field encodes its numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Varint,
    Fixed32,
    Fixed64,
}

/// Visits the bits of each number in a field, whether they are packed or not.
#[inline(always)]
pub(crate) fn for_each_number(
    message: &[u8],
    field: u32,
    encoding: Number,
    mut visit: impl FnMut(u64),
) -> Result<(), Malformed> {
    for found in fields(message) {
        match (found?, encoding) {
            ((number, _), _) if number != field => {}
            ((_, Wire::Varint(bits)), Number::Varint)
            | ((_, Wire::Fixed64(bits)), Number::Fixed64) => visit(bits),
            ((_, Wire::Fixed32(bits)), Number::Fixed32) => visit(bits.into()),
            ((_, Wire::Bytes(mut packed)), _) => {
                while !packed.is_empty() {
                    visit(match encoding {
                        Number::Varint => take_varint(&mut packed)?,
                        Number::Fixed32 => u32::from_le_bytes(take_array(&mut packed)?).into(),
                        Number::Fixed64 => u64::from_le_bytes(take_array(&mut packed)?),
                    });
                }
            }
            _ => return Err(Malformed),
        }
    }
    Ok(())
}

/// The contents of a field of text.
#[inline(always)]
pub(super) fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    // On a short tag, this test is much quicker than the general one.
    if bytes.is_ascii() {
        // SAFETY: ASCII is UTF-8.
        return Ok(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes).map_err(|_| Malformed)
}

#[inline(always)]
fn take_array<const N: usize>(message: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (bytes, rest) = message.split_first_chunk().ok_or(Malformed)?;
    *message = rest;
    Ok(*bytes)
}

#[inline(always)]
pub(super) fn take_varint(message: &mut &[u8]) -> Result<u64, Malformed> {
    let [first] = take_array(message)?;
    if first < 0x80 {
        return Ok(first.into());
    }
    let mut number = u64::from(first & 0x7f);
    for place in 1..10 {
        let [byte] = take_array(message)?;
        number |= u64::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(Malformed)
}

/// A field's number, and whether it is a varint (0), 8 bytes (1), of a given length (2) or 4 (5).
pub(crate) const fn key(field: u8, wire_type: u8) -> u8 {
    field << 3 | wire_type
}

/// Adds a key and a varint.
#[inline]
pub(crate) fn put(buffer: &mut Vec<u8>, key: u8, mut number: u64) {
    buffer.push(key);
    while number >= 0x80 {
        buffer.push(number as u8 | 0x80);
        number >>= 7;
    }
    buffer.push(number as u8);
}

/// Adds a field of text, bytes or a message.
pub(crate) fn put_bytes(buffer: &mut Vec<u8>, field: u8, bytes: &[u8]) -> Result<()> {
    try_grow(buffer, 11 + bytes.len())?;
    put(buffer, key(field, 2), bytes.len() as u64);
    buffer.extend_from_slice(bytes);
    Ok(())
}

/// Adds the fields of a well-formed `message` as they are, but for those with the numbers `except`.
pub(crate) fn put_others(buffer: &mut Vec<u8>, mut message: &[u8], except: &[u32]) -> Result<()> {
    loop {
        let before = message;
        let Ok((number, _)) = take_field(&mut message) else {
            return Ok(());
        };
        if !except.contains(&number) {
            try_extend(buffer, &before[..before.len() - message.len()])?;
        }
    }
}
