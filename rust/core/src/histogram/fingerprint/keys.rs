//! The pseudo-random numbers of a fingerprint. They are a stored format, and can never change.

/// Positions are taken in groups of this many. It is also the number of buckets.
pub(super) const GROUP: usize = 1024;
/// How many numbers a sketch has.
pub const SKETCH_LENGTH: usize = 64;

/// Output number `n` of SplitMix64 with the seed zero.
const fn mix(n: u64) -> u64 {
    let z = n.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// What all groups share.
#[repr(C, align(64))]
pub(super) struct Tables {
    /// An odd key for each place in a group, and then one for each upper half of 64 bits.
    pub keys: [u32; 2 * GROUP],
    /// The signs of a group, then their opposites, and then the first again.
    signs: [f32; 3 * GROUP],
}

pub(super) static TABLES: Tables = {
    let (mut keys, mut signs, mut i) = ([0; 2 * GROUP], [1.0; 3 * GROUP], 0);
    while i < signs.len() {
        if i < keys.len() {
            keys[i] = (mix(i as u64) >> 32) as u32 | 1;
        }
        if (mix((i % GROUP) as u64) ^ (i / GROUP) as u64) & 1 == 1 {
            signs[i] = -1.0;
        }
        i += 1;
    }
    Tables { keys, signs }
};

/// What a run of values within one group is multiplied by, and where it goes.
pub(super) struct Place {
    /// The first value's place in its group.
    pub offset: usize,
    /// The group's odd key.
    pub key: u64,
    /// A group's signs and their opposites are equally likely, or errors of one sign would pile up.
    pub signs: &'static [f32],
    /// The first value's bucket, before wrapping round. No two values of a group share a bucket.
    pub bucket: usize,
}

impl Place {
    /// Cuts values that start at `position` where a group ends.
    #[inline(always)]
    pub fn of_runs<T>(mut position: u64, mut values: &[T]) -> impl Iterator<Item = (Self, &[T])> {
        std::iter::from_fn(move || {
            let place = Self::at(position);
            let run = values.split_off(..values.len().min(GROUP - place.offset))?;
            position = position.wrapping_add(run.len() as u64);
            (!run.is_empty()).then_some((place, run))
        })
    }

    #[inline(always)]
    fn at(position: u64) -> Self {
        let offset = (position % GROUP as u64) as usize;
        let hash = mix(2 * GROUP as u64 + position / GROUP as u64);
        let shift = 16 * ((hash >> 47) as usize % 128);
        Self {
            offset,
            key: hash | 1,
            signs: &TABLES.signs[shift + offset..],
            bucket: (hash >> 54) as usize + offset,
        }
    }
}

/// The row of the Hadamard matrix that gives each number of the sketch.
pub(super) fn hadamard_row(index: usize) -> usize {
    index + SKETCH_LENGTH * ((mix(index as u64) >> 1) as usize % (GROUP / SKETCH_LENGTH))
}
