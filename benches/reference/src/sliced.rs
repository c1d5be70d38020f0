//! Counting by bit slices, with every advantage: the window of 256 buckets is given, values
//! outside it are clamped, and those near an edge are not corrected. An exact kernel would be
//! slower than this, so it shows the most that the method could gain.

use std::hint::black_box;

use fearless_simd::{f32x16, f64x8, i32x16, prelude::*, u8x64, u32x16, u64x4};

/// One bit for each of this many values fills a vector.
const TILE: usize = 256;
const TILES: usize = 16;
const BLOCK: usize = TILE * TILES;
/// A group of 16 buckets with fewer values than this in a block is cheaper to count one by one.
const SPARSE: u64 = 96;

#[inline(always)]
pub fn count<S: Simd>(simd: S, values: &[f32], by_slices: bool) -> [u64; 256] {
    let (mut counts, mut counters) = ([0; 256], [[0; crate::PITCH]; 4]);
    let mut adders = [[u64x4::splat(simd, 0); 4]; 256];
    let mut buckets = [0; BLOCK];
    for block in values.as_chunks::<BLOCK>().0 {
        find_buckets(simd, block, &mut buckets);
        if by_slices {
            count_slices(simd, &buckets, &mut adders, &mut counts);
        } else {
            crate::count_bytes(&buckets, &mut counters);
        }
    }
    for (bucket, count) in counts.iter_mut().enumerate() {
        for place in 0..4 {
            *count += (ones(adders[bucket][place]) << place) + u64::from(counters[place][bucket]);
        }
    }
    counts
}

/// 128 buckets on each side of zero, up to about 7, and the statistics that every kernel needs.
#[inline(always)]
fn find_buckets<S: Simd>(simd: S, block: &[f32; BLOCK], buckets: &mut [u8; BLOCK]) {
    const PER_OCTAVE: f32 = 7.272_541;
    // log2 on [1, 2), highest power first.
    const LOG2: [f32; 6] = [0.0434, -0.4049, 1.5939, -3.4925, 5.0469, -2.7868];
    let (mut min, mut max) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 0.0));
    let (mut sum, mut squares) = (f64x8::splat(simd, 0.0), f64x8::splat(simd, 0.0));
    for (values, buckets) in block.chunks_exact(64).zip(buckets.chunks_exact_mut(64)) {
        let mut packed = u32x16::splat(simd, 0);
        for group in values.chunks_exact(16) {
            let group = f32x16::from_slice(simd, group);
            let (low, high) = group.widen();
            (min, max, sum) = (min.min(group), max.max(group), sum + (low + high));
            squares = high.mul_add(high, low.mul_add(low, squares));

            let bits = group.abs().clamp(4e-5, 7.0).to_bits();
            let mantissa = f32x16::from_bits((bits & 0x007f_ffff) | 0x3f80_0000);
            let mut position = f32x16::splat(simd, LOG2[0] * PER_OCTAVE);
            for coefficient in &LOG2[1..] {
                position = position.mul_add(mantissa, coefficient * PER_OCTAVE);
            }
            let octave: f32x16<S> = ((bits >> 23).cast_signed() - 112).to_float();
            let bucket: i32x16<S> = octave.mul_add(PER_OCTAVE, position - 2.0).to_int();
            packed = packed << 8 | bucket.cast_unsigned() | (group.to_bits() >> 31 << 7);
        }
        packed.bitcast::<u8x64<S>>().store_slice(buckets);
    }
    black_box((min, max, sum, squares));
}

#[inline(always)]
fn count_slices<S: Simd>(
    simd: S,
    buckets: &[u8; BLOCK],
    adders: &mut [[u64x4<S>; 4]; 256],
    counts: &mut [u64; 256],
) {
    // For each value of the low and of the high nibble, which of a tile's values have it.
    let mut low = [[u64x4::splat(simd, 0); TILES]; 16];
    let mut high = low;
    for (tile, bytes) in buckets.as_chunks::<TILE>().0.iter().enumerate() {
        let planes = bit_planes(simd, bytes);
        for (masks, bits) in [(&mut low, &planes[..4]), (&mut high, &planes[4..])] {
            let (first, second) = (decoded(bits[0], bits[1]), decoded(bits[2], bits[3]));
            for (nibble, masks) in masks.iter_mut().enumerate() {
                masks[tile] = first[nibble % 4] & second[nibble / 4];
            }
        }
    }
    for (group, high) in high.iter().enumerate() {
        if ones(high[0]) * (TILES as u64) < SPARSE {
            count_singly(high, buckets, counts);
            continue;
        }
        for (nibble, low) in low.iter().enumerate() {
            // A tree of carry-save adders, so that only every sixteenth vector is counted.
            let (bucket, mut carries) = (group * 16 + nibble, *low);
            let mut places = adders[bucket];
            for (carry, &high) in carries.iter_mut().zip(high) {
                *carry &= high;
            }
            for (place, held) in places.iter_mut().enumerate() {
                for pair in 0..TILES >> (place + 1) {
                    let (a, b) = (carries[2 * pair], carries[2 * pair + 1]);
                    let either = a ^ b;
                    carries[pair] = (a & b) | (either & *held);
                    *held ^= either;
                }
            }
            adders[bucket] = places;
            counts[bucket] += 16 * ones(carries[0]);
        }
    }
}

#[inline(always)]
fn count_singly<S: Simd>(masks: &[u64x4<S>; TILES], buckets: &[u8], counts: &mut [u64; 256]) {
    for (mask, tile) in masks.iter().zip(buckets.chunks_exact(TILE)) {
        for (lane, mut bits) in mask.to_array().into_iter().enumerate() {
            while bits != 0 {
                let bit = bits.trailing_zeros() as usize;
                counts[usize::from(tile[bit % 8 * 32 + lane * 8 + bit / 8])] += 1;
                bits &= bits - 1;
            }
        }
    }
}

/// Transposes eight vectors of bytes into one vector for each bit.
#[inline(always)]
fn bit_planes<S: Simd>(simd: S, bytes: &[u8; TILE]) -> [u64x4<S>; 8] {
    let mut rows = [u64x4::splat(simd, 0); 8];
    for (row, bytes) in rows.iter_mut().zip(bytes.chunks_exact(32)) {
        *row = fearless_simd::u8x32::from_slice(simd, bytes).bitcast();
    }
    for (shift, mask) in [(1, 0x55), (2, 0x33), (4, 0x0f)] {
        for row in 0..8 {
            if row & shift == 0 {
                let differ = (rows[row] >> shift as u32) ^ rows[row + shift];
                let swap = differ & u64::from_ne_bytes([mask; 8]);
                rows[row + shift] ^= swap;
                rows[row] ^= swap << shift as u32;
            }
        }
    }
    rows
}

#[inline(always)]
fn decoded<S: Simd>(low: u64x4<S>, high: u64x4<S>) -> [u64x4<S>; 4] {
    [!(low | high), low & !high, !low & high, low & high]
}

#[inline(always)]
fn ones<S: Simd>(bits: u64x4<S>) -> u64 {
    bits.count_ones().reduce_sum()
}
