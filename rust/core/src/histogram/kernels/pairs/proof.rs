//! Checks that an estimate never gives a value the code of a wrong bucket.
//!
//! `cargo test --release -p tallyboard-core --lib -- --ignored` checks every float32.

use std::array::from_fn;

use fearless_simd::{Avx512, Level, Simd};

use super::avx512::Tables;
use super::estimate::{CODES, Coded, Estimate, FIRST_SKIP};
use super::model::model;
use super::window::{LOWEST, OCTAVES};
use super::{STEP, Window};
use crate::array::{ArrayView, Element};
use crate::histogram::{BinRule, DEFAULT_EDGES, histogram};
use crate::runtime::{Kernel, Runtime};

fn kernel(simd: Avx512) -> impl Fn(Window, [u32; STEP]) -> Coded {
    move |window, values| {
        simd.vectorize(
            #[inline(always)]
            || Tables::new(simd, window).code(bytemuck::must_cast(values)),
        )
    }
}

/// Compares one step's codes with the edges themselves. Returns how many values were skipped.
fn check(window: Window, values: [u32; STEP], coded: Coded) -> u64 {
    let (mut skipped, mut doubts) = (0, 0);
    for (i, index) in coded.indices.map(usize::from).into_iter().enumerate() {
        let codes = [index / CODES, index % CODES];
        for (code, at) in codes.into_iter().zip(2 * i..) {
            let value = f64::from(f32::from_bits(values[at]));
            if (FIRST_SKIP..CODES).contains(&code) {
                skipped += 1;
                doubts |= u32::from(value != 0.0) << at;
                continue;
            }
            let (bucket, negative) = (code / 2, code % 2 == 1);
            let outward = window.first() + bucket + 1;
            let zero = DEFAULT_EDGES.len() / 2;
            let left = if negative {
                zero - outward - 1
            } else {
                zero + outward
            };
            let bucket = DEFAULT_EDGES[left]..DEFAULT_EDGES[left + 1];
            assert!(bucket.contains(&value), "{value:e} in {window:?}");
        }
    }
    assert_eq!(coded.doubts, doubts, "{values:x?} in {window:?}");
    skipped
}

/// Checks every `stride`th pattern: in each window that holds it, or else in the nearest.
fn sweep(stride: usize, estimate: impl Fn(Window, [u32; STEP]) -> Coded) {
    let (mut inside, mut skipped) = (0, 0);
    for sign_and_exponent in 0..512_usize {
        let exponent = sign_and_exponent % 256;
        let nearest = |lowest: usize| lowest.clamp(*LOWEST.start(), *LOWEST.end());
        for lowest in nearest(exponent.saturating_sub(OCTAVES - 1))..=nearest(exponent) {
            let window = Window { lowest };
            for start in (0..1 << 23).step_by(STEP * stride) {
                let mantissa = |i| (start + i * stride) % (1 << 23);
                let values = from_fn(|i| (sign_and_exponent << 23 | mantissa(i)) as u32);
                let skips = check(window, values, estimate(window, values));
                if (lowest..lowest + OCTAVES).contains(&exponent) {
                    (inside, skipped) = (inside + STEP as u64, skipped + skips);
                }
            }
        }
    }
    println!("{skipped} of {inside} values inside a window were skipped");
    assert!(skipped < inside / 400);
}

/// Steps of values in and around each window, with zeros and other special values in any lane.
fn mixed_steps() -> impl Iterator<Item = (Window, [u32; STEP])> {
    let mut random = fastrand::Rng::with_seed(5);
    LOWEST.cycle().take(20_000).map(move |lowest| {
        let around = (lowest as u32 - 2) << 23..((lowest + OCTAVES) as u32 + 2) << 23;
        let value = |_| {
            let magnitude = match random.u8(..16) {
                0 => random.choice([0, 1, 1 << 16, 0xff << 23]).unwrap(),
                1 => random.u32(..),
                _ => random.u32(around.clone()),
            };
            magnitude | u32::from(random.bool()) << 31
        };
        (Window { lowest }, from_fn(value))
    })
}

#[test]
fn the_avx512_kernel_equals_its_model() {
    let Some(simd) = Level::new().as_avx512() else {
        return println!("this CPU lacks AVX-512");
    };
    let compared = |window, values| {
        let real = kernel(simd)(window, values);
        assert_eq!(real, model(window, values), "{values:x?} in {window:?}");
        real
    };
    for (window, values) in mixed_steps() {
        compared(window, values);
    }
    sweep(8191, compared);
}

#[test]
fn a_sample_of_float32_gets_right_codes() {
    for (window, values) in mixed_steps() {
        check(window, values, model(window, values));
    }
    sweep(8191, model);
}

#[test]
#[ignore = "takes minutes"]
fn every_float32_gets_a_right_code() {
    match Level::new().as_avx512() {
        Some(simd) => sweep(1, kernel(simd)),
        None => sweep(1, model),
    }
}

/// In these tests the AVX2 kernel counts pairs with the model, and the portable one counts singly.
#[test]
fn pairs_give_the_counts_of_the_exact_table() {
    // Each window lasts for one sample and a half, so some are kept, left and given up.
    let mut random = fastrand::Rng::with_seed(7);
    let mut floats = Vec::new();
    for scale in [1.0, 1.0, 1e-3, 0.0, 3e4, 1e-3] {
        floats.extend((0..786_449).map(|_| match random.u16(..400) {
            0 => f32::from_bits(random.u32(..)),
            1..100 => random.choice([0.0, -0.0]).unwrap(),
            _ => (random.f32() - random.f32()) * scale,
        }));
    }
    let halves: Vec<_> = floats.iter().copied().map(half::f16::from_f32).collect();
    let views = [
        ArrayView::of_slice(&floats, Element::F32).unwrap(),
        ArrayView::of_slice(&halves, Element::F16).unwrap(),
    ];
    let kernels = Kernel::available();
    for view in views {
        let [paired, single] = [kernels[0], kernels[kernels.len() - 1]].map(|kernel| {
            let runtime = Runtime { kernel, threads: 1 };
            histogram(&view, &BinRule::tensorflow(), runtime, &|| false).unwrap()
        });
        assert!(paired.counts().eq(single.counts()));
        assert_eq!(paired.stats().num, single.stats().num);
        let with = |threads| {
            let runtime = Runtime {
                kernel: kernels[0],
                threads,
            };
            histogram(&view, &BinRule::tensorflow(), runtime, &|| false).unwrap()
        };
        assert_eq!(with(3), paired);
    }
}
