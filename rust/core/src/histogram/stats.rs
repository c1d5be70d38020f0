//! The statistics that accompany the buckets.

/// Statistics of the finite values, and how many others there were.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stats {
    /// The smallest finite value; infinity if there is none.
    pub min: f64,
    /// The largest finite value; minus infinity if there is none.
    pub max: f64,
    /// How many values are finite, whether or not a bucket took them.
    pub num: u64,
    /// The sum of the finite values.
    pub sum: f64,
    /// The sum of their squares.
    pub sum_squares: f64,
    /// How many values are NaN.
    pub nan_count: u64,
    /// How many values are infinite.
    pub inf_count: u64,
}

impl Stats {
    /// The statistics of no values.
    pub const EMPTY: Self = Self {
        min: f64::INFINITY,
        max: f64::NEG_INFINITY,
        num: 0,
        sum: 0.0,
        sum_squares: 0.0,
        nan_count: 0,
        inf_count: 0,
    };

    /// Takes in `count` occurrences of `value`.
    #[inline]
    pub(crate) fn add(&mut self, value: f64, count: u64) {
        if value.is_finite() {
            self.min = self.min.min(value);
            self.max = self.max.max(value);
            self.num += count;
            self.sum += value * count as f64;
            self.sum_squares += value * value * count as f64;
        } else if value.is_nan() {
            self.nan_count += count;
        } else {
            self.inf_count += count;
        }
    }

    #[inline]
    pub(crate) fn merge(&mut self, other: &Self) {
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.num += other.num;
        self.sum += other.sum;
        self.sum_squares += other.sum_squares;
        self.nan_count += other.nan_count;
        self.inf_count += other.inf_count;
    }

    /// The statistics of the same values, each occurring `times` times.
    pub(crate) fn repeated(self, times: u64) -> Self {
        Self {
            num: self.num * times,
            sum: self.sum * times as f64,
            sum_squares: self.sum_squares * times as f64,
            nan_count: self.nan_count * times,
            inf_count: self.inf_count * times,
            ..self
        }
    }

    /// The largest finite magnitude; zero if there is none.
    pub(crate) fn largest(&self) -> f64 {
        self.max.max(-self.min).max(0.0).abs()
    }

    /// The smallest and largest finite value, if there is any.
    pub(crate) fn extent(&self) -> Option<(f64, f64)> {
        (self.num > 0).then_some((self.min, self.max))
    }
}
