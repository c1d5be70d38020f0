//! The 16-bit floats that a kernel reads straight from an array.

use bytemuck::Pod;
use fearless_simd::{prelude::*, u16x16};
use half::{bf16, f16};

use super::{GROUP, Stored};

/// A 16-bit float.
pub(in crate::histogram) trait Half: Stored<Float = f32> + Pod {
    #[inline(always)]
    fn pattern(&self) -> usize {
        // SAFETY: a reference is a valid pointer. Volatile, because taking lanes out of a vector
        // register is slower than loading each.
        unsafe { std::ptr::read_volatile(bytemuck::must_cast_ref::<Self, u16>(self)) }.into()
    }
}

impl Half for bf16 {}
impl Half for f16 {}

impl Stored for bf16 {
    type Float = f32;

    #[inline(always)]
    fn float(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn floats<S: Simd>(simd: S, group: &[Self; GROUP]) -> [f32; GROUP] {
        let (low, high) = u16x16::load_array(simd, bytemuck::must_cast(*group)).widen();
        bytemuck::must_cast((low.combine(high) << 16).to_array())
    }
}

impl Stored for f16 {
    type Float = f32;

    #[inline(always)]
    fn float(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn floats<S: Simd>(_simd: S, group: &[Self; GROUP]) -> [f32; GROUP] {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{__m128i, _mm256_cvtph_ps, _mm512_cvtph_ps};

            use bytemuck::must_cast;
            if _simd.level().as_avx512().is_some() {
                // SAFETY: the level proves that the CPU has AVX-512.
                return must_cast(unsafe { _mm512_cvtph_ps(must_cast(*group)) });
            }
            if _simd.level().as_avx2().is_some() {
                let [low, high]: [__m128i; 2] = must_cast(*group);
                // SAFETY: the level proves that the CPU has x86-64-v3, of which F16C is a part.
                return must_cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] });
            }
        }
        let mut floats = [0.0; GROUP];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&group[..], &mut floats);
        floats
    }
}
