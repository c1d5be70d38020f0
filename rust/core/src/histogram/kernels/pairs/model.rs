//! The AVX-512 estimate in scalar code, so that any CPU can prove its margin and run its loop.

use std::array::from_fn;

use super::avx512::{FRACTIONS, PAST_MARGIN, SLOPES, STARTS, WHOLES};
use super::estimate::{CODES, Coded, Estimate, FIRST_SKIP};
use super::window::OCTAVES;
use super::{STEP, Window};
use crate::histogram::kernels::GROUP;

pub(super) struct Model(pub Window);

impl Estimate for Model {
    fn code(&self, values: [[f32; GROUP]; 2]) -> Coded {
        model(self.0, bytemuck::must_cast(values))
    }
}

pub(super) fn model(window: Window, values: [u32; STEP]) -> Coded {
    let code = |i: usize| {
        let bits = values[i];
        let (exponent, segment) = (usize::from((bits >> 23) as u8), (bits >> 18) as usize % 32);
        let rise = ((bits >> 2 & 0xffff) * u32::from(SLOPES[segment])) >> 16;
        let units = STARTS[segment] + FRACTIONS[exponent] + rise as u16;
        if exponent.wrapping_sub(window.lowest) >= OCTAVES || units & PAST_MARGIN == 0 {
            return FIRST_SKIP + i / 2;
        }
        let bucket = (units >> 12) + WHOLES[exponent] - WHOLES[window.lowest];
        2 * usize::from(bucket) + (bits >> 31) as usize
    };
    let codes: [usize; STEP] = from_fn(code);
    let doubt = |i: usize| u32::from(codes[i] >= FIRST_SKIP && values[i] << 1 != 0) << i;
    Coded {
        indices: from_fn(|i| (codes[2 * i] * CODES + codes[2 * i + 1]) as u16),
        doubts: (0..STEP).map(doubt).sum(),
    }
}
