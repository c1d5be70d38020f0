//! Every kernel that this CPU has, against a naive version.

use half::{bf16, f16};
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
const RULES: [Rule; 7] = [
    Rule::Default,
    Rule::Equal(1),
    Rule::Equal(37),
    Rule::Equal(20_000),
    Rule::Histc(1000, -1.5, 2.1),
    Rule::Edges(&UNEVEN),
    Rule::Edges(&[-1.0, -0.5, 0.0, 0.5]),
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
    assert!(result.counts() == counts, "counts differ: {context}");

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

fn check(view: &ArrayView, values: &[f64], single: bool, rules: &[Rule]) {
    for kernel in Kernel::available() {
        for &rule in rules {
            let result = histogram(view, &rule.built(), Runtime { kernel, threads: 3 }).unwrap();
            let context = format!("{} {rule:?}, {} values", kernel.name(), values.len());
            assert_matches(&result, values, rule, single, &context);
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
        let view = ArrayView::new(bytes, layout, element, swapped).unwrap();
        check(&view, &values, size <= 2, &[Rule::Default, RULES[4]]);
    }
}

#[test]
fn many_arrays_at_once_equal_one_by_one() {
    let mut random = fastrand::Rng::with_seed(4);
    let values: Vec<f32> = (0..900_000).map(|_| random.f32()).collect();
    let (rule, kernel) = (BinRule::equal(50).unwrap(), Kernel::available()[0]);
    let view = |len: usize| ArrayView::of_slice(&values[..len], Element::F32).unwrap();
    let lengths = [0, 900_000, 7].into_iter().chain(30_000..30_020);
    let jobs: Vec<_> = lengths.map(|len| (view(len), &rule)).collect();
    let together = histograms(&jobs, Runtime { kernel, threads: 4 });
    assert_eq!(together.len(), jobs.len());
    for ((view, _), result) in jobs.iter().zip(together) {
        let alone = histogram(view, &rule, Runtime { kernel, threads: 1 });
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
