//! Every kernel that this CPU has, against a naive version.

use std::sync::atomic::{AtomicUsize, Ordering};

use half::{bf16, f16};
use tallyboard_core::Error;
use tallyboard_core::array::{ArrayView, Element, Layout};
use tallyboard_core::histogram::{BinRule, DEFAULT_EDGES, Histogram, histogram, histograms};
use tallyboard_core::runtime::{Kernel, Runtime};

/// A rule, and how the naive version finds a bucket under it.
#[derive(Clone, Copy, Debug)]
enum Rule<'a> {
    Default,
    Equal(usize),
    Histc(usize, f64, f64),
    Edges(&'a [f64]),
}

const UNEVEN: [f64; 8] = [f64::NEG_INFINITY, -2.0, -0.1, 0.0, 0.0, 0.1, 1.0, 1.0];
const RULES: [Rule; 8] = [
    Rule::Default,
    Rule::Equal(1),
    Rule::Equal(37),
    Rule::Equal(20_000),
    Rule::Histc(1000, -1.5, 2.1),
    Rule::Edges(&UNEVEN),
    Rule::Edges(&[-1.0, -0.5, 0.0, 0.5]),
    Rule::Histc(128, -1.5, 2.1),
];

impl Rule<'_> {
    fn built(self) -> BinRule {
        match self {
            Self::Default => Ok(BinRule::tensorflow()),
            Self::Equal(bins) => BinRule::equal(bins),
            Self::Histc(bins, min, max) => BinRule::histc(bins, min, max),
            Self::Edges(edges) => BinRule::edges(edges.to_vec()),
        }
        .unwrap()
    }

    fn bucket(self, edges: &[f64], value: f64, single: bool) -> Option<usize> {
        let bins = edges.len() - 1;
        let (low, high) = (edges[0], edges[bins]);
        let value = match self {
            Self::Default => value.clamp(low, high),
            _ if value < low || value > high => return None,
            _ => value,
        };
        let bucket = match self {
            Self::Histc(..) if single => {
                ((value as f32 - low as f32) * bins as f32 / (high as f32 - low as f32)) as usize
            }
            Self::Histc(..) => ((value - low) * bins as f64 / (high - low)) as usize,
            _ => edges.partition_point(|&edge| edge <= value) - 1,
        };
        Some(bucket.min(bins - 1))
    }
}

fn assert_matches(result: &Histogram, values: &[f64], rule: Rule, single: bool, context: &str) {
    let finite: Vec<f64> = values.iter().copied().filter(|v| v.is_finite()).collect();
    let mut counts = vec![0; result.counts().len()];
    let buckets = finite
        .iter()
        .map(|&v| rule.bucket(result.edges(), v, single));
    buckets.flatten().for_each(|bucket| counts[bucket] += 1);
    assert!(result.counts().eq(counts), "counts differ: {context}");

    let stats = result.stats();
    let count = |test: fn(f64) -> bool| values.iter().filter(|&&v| test(v)).count() as u64;
    let expected = [f64::is_finite, f64::is_nan, f64::is_infinite].map(count);
    assert_eq!(
        [stats.num, stats.nan_count, stats.inf_count],
        expected,
        "{context}"
    );
    let fold = |start, pick: fn(f64, f64) -> f64| finite.iter().copied().fold(start, pick);
    assert_eq!(stats.min, fold(f64::INFINITY, f64::min), "{context}");
    assert_eq!(stats.max, fold(f64::NEG_INFINITY, f64::max), "{context}");
    let (sum, size) = (fold(0.0, |a, v| a + v), fold(0.0, |a, v| a + v.abs()));
    let squares = fold(0.0, |a, v| a + v * v);
    assert!((stats.sum - sum).abs() <= 1e-10 * size, "{context}");
    let close = (stats.sum_squares - squares).abs() <= 1e-10 * squares;
    assert!(close || stats.sum_squares == squares, "{context}");
}

/// The kernel that `TALLYBOARD_KERNEL` names, or else all that this CPU has.
fn kernels() -> Vec<Kernel> {
    match std::env::var("TALLYBOARD_KERNEL") {
        Ok(name) => vec![Kernel::named(&name).unwrap()],
        Err(_) => Kernel::available(),
    }
}

fn check(view: &ArrayView, values: &[f64], single: bool, rules: &[Rule]) {
    for kernel in kernels() {
        for &rule in rules {
            let with = |threads| {
                histogram(view, &rule.built(), Runtime { kernel, threads }, &|| false).unwrap()
            };
            // One thread may have enough values to count in pairs, where three count singly.
            let result = with(1);
            let context = format!("{} {rule:?}, {} values", kernel.name(), values.len());
            assert_matches(&result, values, rule, single, &context);
            assert!(result == with(3), "threads differ: {context}");
        }
    }
}

fn check_f64(values: &[f64], rules: &[Rule]) {
    let view = ArrayView::of_slice(values, Element::F64).unwrap();
    check(&view, values, false, rules);
}

fn check_f32(values: &[f32], rules: &[Rule]) {
    let wide: Vec<f64> = values.iter().copied().map(f64::from).collect();
    let view = ArrayView::of_slice(values, Element::F32).unwrap();
    check(&view, &wide, true, rules);
}

/// Checks each edge's neighbours in both widths. They come in unequal numbers, so that two
/// opposite mistakes cannot cancel.
fn check_around(edges: &[f64], rule: Rule) {
    let edges = edges.iter().filter(|edge| edge.is_finite());
    let signed: Vec<f64> = edges.flat_map(|&edge| [edge, -edge, -edge]).collect();
    macro_rules! around {
        ($value:expr) => {{
            let (below, above) = ($value.next_down(), $value.next_up());
            [below, $value, $value, above, above, above, above]
        }};
    }
    let wide: Vec<f64> = signed.iter().flat_map(|&e| around!(e)).collect();
    check_f64(&wide, &[rule]);
    let narrow: Vec<f32> = signed.iter().flat_map(|&e| around!(e as f32)).collect();
    check_f32(&narrow, &[rule]);
}

#[test]
fn each_edge_and_its_neighbours() {
    check_around(&DEFAULT_EDGES[774..], Rule::Default);
    check_around(&UNEVEN, Rule::Edges(&UNEVEN));
    let even: Vec<f64> = (0..=1000).map(|k| f64::from(k) * 0.0036 + -1.5).collect();
    check_around(&even, Rule::Edges(&even));
    check_around(&even, Rule::Histc(1000, -1.5, 2.1));
}

#[test]
fn every_16_bit_pattern() {
    type Decode = fn(u16) -> f64;
    let types: [(Element, Decode); 4] = [
        (Element::F16, |bits| f16::from_bits(bits).to_f64()),
        (Element::Bf16, |bits| bf16::from_bits(bits).to_f64()),
        (Element::I16, |bits| (bits as i16).into()),
        (Element::U16, f64::from),
    ];
    // Long arrays are counted by pattern, short ones converted.
    for len in [1 << 16, (1 << 20) + 5] {
        let bits: Vec<u16> = (0..=u16::MAX).cycle().take(len).collect();
        for (element, decode) in types {
            let values: Vec<f64> = bits.iter().copied().map(decode).collect();
            let view = ArrayView::of_slice(&bits, element).unwrap();
            check(&view, &values, true, &RULES);
        }
    }
}

#[test]
fn every_tail_length_at_every_offset() {
    let mut random = fastrand::Rng::with_seed(1);
    let values: Vec<f64> = (0..2200).map(|_| 4.0 * random.f64() - 2.0).collect();
    let narrow: Vec<f32> = values.iter().map(|&value| value as f32).collect();
    let rules = [&RULES[..3], &RULES[4..]].concat();
    for len in (0..=100).chain(2040..2070) {
        for offset in 0..16 {
            check_f64(&values[offset..][..len], &rules);
            check_f32(&narrow[offset..][..len], &rules);
        }
    }
}

#[test]
fn random_bit_patterns_and_special_values() {
    let mut random = fastrand::Rng::with_seed(2);
    let special = [
        0.0,
        -0.0,
        f32::NAN,
        -f32::NAN,
        f32::INFINITY,
        f32::NEG_INFINITY,
        1e-45,
    ];
    for len in [50, 5000, 400_000] {
        let mut value = |_| match random.u8(..20) {
            0 => random.choice(special).unwrap(),
            _ => f32::from_bits(random.u32(..)),
        };
        check_f32(&(0..len).map(&mut value).collect::<Vec<_>>(), &RULES);
        let value = |_| f64::from_bits(random.u64(..)) / 1e6;
        check_f64(&(0..len).map(value).collect::<Vec<_>>(), &RULES);
    }
}

#[test]
fn random_layouts_of_every_integer_type() {
    type Decode = fn(u64) -> f64;
    let types: [(Element, Decode); 7] = [
        (Element::Bool, |bits| (bits as u8 != 0).into()),
        (Element::I8, |bits| (bits as i8).into()),
        (Element::I16, |bits| (bits as i16).into()),
        (Element::I32, |bits| (bits as i32).into()),
        (Element::U32, |bits| (bits as u32).into()),
        (Element::I64, |bits| bits as i64 as f64),
        (Element::U64, |bits| bits as f64),
    ];
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..400 {
        let (element, decode) = random.choice(types).unwrap();
        let (size, swapped, axes) = (element.size(), random.bool(), random.usize(..4));
        let shape: Vec<usize> = (0..axes).map(|_| random.usize(..30)).collect();
        let unit = random.choice([1, size as isize]).unwrap();
        let strides: Vec<isize> = (0..axes).map(|_| unit * random.isize(-9..10)).collect();
        let layout = Layout::new(&shape, &strides, size).unwrap();
        let memory: Vec<u8> = (0..=layout.span()).map(|_| random.u8(..)).collect();
        let bytes = &memory[random.usize(..2)..];

        let mut offsets = vec![layout.lead() as isize];
        for (&len, &stride) in shape.iter().zip(&strides) {
            let along = |&start: &isize| (0..len as isize).map(move |i| start + i * stride);
            offsets = offsets.iter().flat_map(along).collect();
        }
        let read = |&offset: &isize| {
            let mut item = bytes[offset as usize..][..size].to_vec();
            if swapped == cfg!(target_endian = "big") {
                item.reverse();
            }
            decode(
                item.iter()
                    .fold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            )
        };
        let values: Vec<f64> = offsets.iter().map(read).collect();
        let view = ArrayView::new(bytes, &layout, element, swapped).unwrap();
        check(&view, &values, size <= 2, &[Rule::Default, RULES[4]]);
    }
}

/// Long enough to be counted in pairs, with a tail of more than one group.
const LONG: usize = (3 << 17) + 51;

/// Bell-shaped values, with `special` in place of about one in `rarity`.
fn bell(len: usize, rarity: usize, special: &[f32]) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(6);
    let value = |_| match random.usize(..rarity) {
        0 => *random.choice(special).unwrap(),
        _ => random.f32() + random.f32() + random.f32() - 1.5,
    };
    (0..len).map(value).collect()
}

const SPECIAL: [f32; 8] = [
    0.0,
    -0.0,
    f32::NAN,
    f32::INFINITY,
    1e-45,
    -1e-45,
    1e30,
    -3e-9,
];

#[test]
fn pairs_with_special_values_and_neighbours_of_edges() {
    let edges = DEFAULT_EDGES[950..1075].iter().map(|&edge| edge as f32);
    let near = edges.flat_map(|e| [e.next_down(), e, e.next_up(), -e, -e, -e.next_down()]);
    let rules = [
        Rule::Default,
        RULES[2],
        RULES[7],
        Rule::Histc(223, -1.0, 1.0),
    ];
    check_f32(&bell(LONG, 70, &near.collect::<Vec<_>>()), &rules[..1]);
    check_f32(&bell(LONG, 100, &SPECIAL), &rules);
    check_f32(&bell(LONG, 2, &[0.0]), &rules[..1]);
    check_f32(&bell(LONG, 2, &[0.0, -0.0]), &rules[..1]);
    let wide: Vec<f64> = bell(LONG, 100, &SPECIAL)
        .into_iter()
        .map(f64::from)
        .collect();
    check_f64(&wide, &rules[1..3]);
}

/// Stretches that suit different windows or none, and change both at a sample and between two.
fn changing_course() -> Vec<f32> {
    let mut values = bell(1 << 20, 500, &SPECIAL);
    let changes: [fn(f32) -> f32; 8] = [
        |x| x,
        |x| x * 1e-3,
        |_| 0.7,
        |x| x * 1e19,
        |x| x.powi(15),
        |x| x * 1e-9,
        |x| x.max(0.0),
        |x| x * 100.0,
    ];
    for (stretch, change) in values.chunks_mut(1 << 17).zip(changes) {
        stretch.iter_mut().for_each(|x| *x = change(*x));
    }
    values.extend(bell(9000, 500, &SPECIAL));
    values
}

#[test]
fn pairs_through_data_that_changes() {
    check_f32(&changing_course(), &[Rule::Default, RULES[7]]);
}

#[test]
fn pairs_of_bins_fitted_to_the_values() {
    let rules = [1, 128, 223, 1000].map(|bins| Rule::Histc(bins, 0.0, 0.0));
    let crowded: Vec<f32> = bell(LONG, 2, &[0.0]).iter().map(|x| x.powi(9)).collect();
    for values in [
        &bell(LONG, 9, &[1.5, -1.5]),
        &bell(LONG, 100, &SPECIAL[..6]),
        &crowded,
    ] {
        check_f32(values, &rules);
        check_f32(&values[..77], &rules);
    }
    check_f32(&vec![0.7; LONG], &rules);
}

#[test]
fn pairs_of_16_bit_floats() {
    let floats = changing_course();
    let halves: Vec<f16> = floats.iter().copied().map(f16::from_f32).collect();
    let values: Vec<f64> = halves.iter().copied().map(f64::from).collect();
    let view = ArrayView::of_slice(&halves, Element::F16).unwrap();
    check(&view, &values, true, &[Rule::Default]);
    let brains: Vec<bf16> = floats.iter().copied().map(bf16::from_f32).collect();
    let values: Vec<f64> = brains.iter().copied().map(f64::from).collect();
    let view = ArrayView::of_slice(&brains, Element::Bf16).unwrap();
    check(&view, &values, true, &[Rule::Default]);
}

/// Each thread samples other blocks, so this also sets pairs against single counts.
#[test]
fn sums_depend_neither_on_threads_nor_on_samples() {
    let floats = changing_course().repeat(4);
    let halves: Vec<f16> = floats.iter().copied().map(f16::from_f32).collect();
    let views = [
        ArrayView::of_slice(&floats, Element::F32).unwrap(),
        ArrayView::of_slice(&halves, Element::F16).unwrap(),
    ];
    for (view, kernel) in views
        .iter()
        .flat_map(|v| kernels().into_iter().map(move |k| (v, k)))
    {
        let with = |threads| {
            histogram(
                view,
                &BinRule::tensorflow(),
                Runtime { kernel, threads },
                &|| false,
            )
            .unwrap()
        };
        assert_eq!(with(1), with(2));
        assert_eq!(with(1), with(4));
    }
}

#[test]
fn uneven_edges_of_any_spacing() {
    let cubes: Vec<f64> = (-50..50).map(|k| (f64::from(k) / 25.0).powi(3)).collect();
    let crowded: Vec<f64> = (0..300).map(|k| 1.0 + f64::from(k * k) * 1e-13).collect();
    let vast = [
        -1e300,
        -1e200,
        -1e-200,
        -0.0,
        1e-300,
        1e39,
        1e305,
        f64::INFINITY,
    ];
    let all = [f64::NEG_INFINITY, f64::INFINITY];
    let tiny = [1e-35, 1e-310].map(|unit| cubes.iter().map(|e| e * unit).collect::<Vec<_>>());
    for edges in [
        &cubes[..],
        &crowded,
        &vast,
        &all,
        &[0.5, 0.5],
        &[0.0, 0.0],
        &tiny[0],
        &tiny[1],
    ] {
        check_around(edges, Rule::Edges(edges));
        check_f32(&bell(70_003, 20, &SPECIAL), &[Rule::Edges(edges)]);
    }
}

#[test]
fn a_reduction_stops_when_asked_and_the_next_is_right() {
    let values = bell(1 << 21, 100, &SPECIAL);
    let (rule, kernel) = (BinRule::tensorflow(), kernels()[0]);
    // Rows that overlap make minutes of work.
    for (threads, rows, arrays) in [
        (1, 1 << 20, 1),
        (3, 1 << 20, 1),
        (1, 2, 100_000),
        (3, 2, 100_000),
    ] {
        let layout = Layout::new(&[rows, 1 << 20], &[4, 4], 4).unwrap();
        let view = ArrayView::new(bytemuck::cast_slice(&values), &layout, Element::F32, false);
        let (asked, caller) = (AtomicUsize::new(0), std::thread::current().id());
        let stop = || {
            assert_eq!(std::thread::current().id(), caller);
            asked.fetch_add(1, Ordering::Relaxed) >= 1
        };
        let jobs = vec![(view.unwrap(), &rule); arrays];
        let result = histograms(&jobs, Runtime { kernel, threads }, &stop);
        assert!(matches!(result, Err(Error::Interrupted)));
        assert_eq!(asked.into_inner(), 2);
    }
    check_f32(&values[..LONG], &[Rule::Default]);
}

#[test]
fn many_arrays_at_once_equal_one_by_one() {
    let mut random = fastrand::Rng::with_seed(4);
    let values: Vec<f32> = (0..1_900_000).map(|_| random.f32()).collect();
    let (rule, kernel) = (BinRule::equal(50).unwrap(), Kernel::available()[0]);
    let view = |len: usize| ArrayView::of_slice(&values[..len], Element::F32).unwrap();
    let lengths = [0, 1_900_000, 7].into_iter().chain(30_000..30_020);
    let jobs: Vec<_> = lengths.map(|len| (view(len), &rule)).collect();
    let together = histograms(&jobs, Runtime { kernel, threads: 4 }, &|| false).unwrap();
    assert_eq!(together.len(), jobs.len());
    for ((view, _), result) in jobs.iter().zip(together) {
        let alone = histogram(view, &rule, Runtime { kernel, threads: 1 }, &|| false);
        assert_eq!(result.unwrap(), alone.unwrap());
    }
}

#[test]
fn kernels_are_found_by_name() {
    let names: Vec<_> = Kernel::available().iter().map(Kernel::name).collect();
    println!("testing {names:?}");
    assert_eq!(names.last(), Some(&"portable"));
    assert!(names.iter().all(|name| Kernel::named(name).is_ok()));
    assert!(Kernel::named("sse9").is_err());
}
