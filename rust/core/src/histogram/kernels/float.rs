//! The two types that the kernels compute in, and the floats that they read.

use fearless_simd::{SimdFloatElement, f32x16, f64x8, prelude::*};

use super::GROUP;
use crate::histogram::default_edges;

/// A float that a kernel reads straight from an array.
pub(in crate::histogram) trait Stored: Copy {
    /// The type that holds these values in a kernel.
    type Float: Float;

    fn float(self) -> Self::Float;

    fn floats<S: Simd>(simd: S, group: &[Self; GROUP]) -> [Self::Float; GROUP];
}

macro_rules! as_itself {
    ($($float:ty),*) => {$(
        impl Stored for $float {
            type Float = Self;

            #[inline(always)]
            fn float(self) -> Self {
                self
            }

            #[inline(always)]
            fn floats<S: Simd>(_: S, group: &[Self; GROUP]) -> [Self; GROUP] {
                *group
            }
        }
    )*};
}
as_itself!(f32, f64);

pub(in crate::histogram) trait Float:
    SimdFloatElement + Into<f64> + Stored<Float = Self> + bytemuck::Pod + PartialOrd
{
    const ZERO: Self;
    const NAN: Self;
    const INFINITY: Self;

    /// The value's slot among the default edges; always below [`default_edges::SLOTS`].
    fn default_slot(&self) -> usize;

    fn to_f32(self) -> f32;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, group: &[Self; GROUP]) -> [f64x8<S>; 2] {
        let mut wide = [0.0; GROUP];
        for (wide, &value) in wide.iter_mut().zip(group) {
            *wide = value.into();
        }
        let (low, high) = wide.split_at(GROUP / 2);
        [f64x8::from_slice(simd, low), f64x8::from_slice(simd, high)]
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, group: &[Self; GROUP]) -> f32x16<S> {
        f32x16::load_array(simd, group.map(Self::to_f32))
    }
}

macro_rules! float {
    ($float:ident, $bits:ty, $slot_of:path) => {
        impl Float for $float {
            const ZERO: Self = 0.0;
            const NAN: Self = $float::NAN;
            const INFINITY: Self = $float::INFINITY;

            #[inline(always)]
            fn default_slot(&self) -> usize {
                // SAFETY: the pointer comes from a reference to a type of the same layout.
                // Volatile, so that the table's index and its addend come from a single read,
                // and from memory: taking lanes out of a vector register is slower.
                $slot_of(unsafe { std::ptr::from_ref(self).cast::<$bits>().read_volatile() })
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }
        }
    };
}
float!(f32, u32, default_edges::slot_of_f32);
float!(f64, u64, default_edges::slot_of_f64);
