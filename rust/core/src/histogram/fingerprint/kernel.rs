//! The fast loop: the checksum, the squares and the buckets of float32 values, all at once.

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16, u64x8};

use super::keys::{GROUP, Place, TABLES};
use crate::histogram::kernels::prefetch;

const LANES: usize = 16;

/// Sums in float32. They are only right for a few values, all finite and of a moderate size.
#[repr(C, align(64))]
pub(super) struct NarrowSums {
    /// Twice as many as there are, so that the loop need not wrap round.
    pub buckets: [f32; 2 * GROUP],
    pub squares: f64,
    /// Of the bits of the float32 values. It is right for any values.
    pub checksum: u64,
}

impl NarrowSums {
    pub const ZERO: Self = Self {
        buckets: [0.0; 2 * GROUP],
        squares: 0.0,
        checksum: 0,
    };

    pub fn add(&mut self, level: Level, position: u64, block: &[f32]) {
        dispatch!(level, simd => for (place, run) in Place::of_runs(position, block) {
            self.add_run(simd, &place, run);
        });
    }

    #[inline(always)]
    fn add_run<S: Simd>(&mut self, simd: S, place: &Place, run: &[f32]) {
        let (values, last_values) = run.as_chunks::<LANES>();
        let (keys, last_keys) = TABLES.keys[place.offset..][..run.len()].as_chunks::<LANES>();
        let (signs, last_signs) = place.signs[..run.len()].as_chunks::<LANES>();
        let (buckets, last_buckets) =
            self.buckets[place.bucket..][..run.len()].as_chunks_mut::<LANES>();

        let (mut products, mut squares) = (u64x8::splat(simd, 0), f32x16::splat(simd, 0.0));
        let low = u64x8::splat(simd, u32::MAX.into());
        for (((values, keys), signs), buckets) in values.iter().zip(keys).zip(signs).zip(buckets) {
            prefetch(values);
            let values = f32x16::from_slice(simd, values);
            let bits: u64x8<S> = values.bitcast();
            let keys: u64x8<S> = u32x16::from_slice(simd, keys).bitcast();
            products += (bits & low) * (keys & low) + (bits >> 32) * (keys >> 32);
            squares = values.mul_add(values, squares);
            let signs = f32x16::from_slice(simd, signs);
            let sums = values.mul_add(signs, f32x16::from_slice(simd, buckets));
            sums.store_slice(buckets);
        }

        let mut sum = products
            .as_slice()
            .iter()
            .fold(0, |a, &b| b.wrapping_add(a));
        let mut squares = squares.reduce_sum();
        for (i, &value) in last_values.iter().enumerate() {
            sum = sum.wrapping_add(u64::from(value.to_bits()) * u64::from(last_keys[i]));
            squares += value * value;
            last_buckets[i] += value * last_signs[i];
        }
        self.checksum = self.checksum.wrapping_add(sum.wrapping_mul(place.key));
        self.squares += f64::from(squares);
    }
}
