//! A few figures for each tag of a run, in memory that does not grow with the points.

use super::catalog::{Catalog, Kind, LeftOut};
use super::cursor::{Record, Sink};
use super::points::{Decoded, decode};
use super::restarts::{Fate, Judge};
use super::room::push;
use crate::Result;

/// A curve has from half as many stretches as this to as many, once it has enough points.
const MOST_STRETCHES: usize = 64;

/// What the files hold for one tag and kind, superseded points included.
#[derive(Clone, Debug, Default)]
pub struct Line {
    /// How many values there are.
    pub count: u64,
    /// The bytes that they take. The values of one event share what it needs besides them.
    pub bytes: u64,
    /// The step of the value that was logged last.
    pub last_step: i64,
    /// The last scalar.
    pub last_value: Option<f64>,
    /// The sum and the count of the finite scalars in each stretch of `2^halvings` scalars.
    stretches: Vec<(f64, u64)>,
    halvings: u32,
    scalars: u64,
}

impl Line {
    /// The mean of each stretch of the scalars, in the order of logging. NaN if none is finite.
    pub fn curve(&self) -> impl Iterator<Item = f64> {
        self.stretches.iter().map(|&(sum, n)| sum / n as f64)
    }

    #[inline(always)]
    fn add(&mut self, number: f64) -> Result<()> {
        self.last_value = Some(number);
        if self.scalars >> self.halvings == MOST_STRETCHES as u64 {
            for pair in 0..MOST_STRETCHES / 2 {
                let (a, b) = (self.stretches[2 * pair], self.stretches[2 * pair + 1]);
                self.stretches[pair] = (a.0 + b.0, a.1 + b.1);
            }
            self.stretches.truncate(MOST_STRETCHES / 2);
            self.halvings += 1;
        }
        let stretch = (self.scalars >> self.halvings) as usize;
        if stretch == self.stretches.len() {
            push(&mut self.stretches, (0.0, 0))?;
        }
        self.scalars += 1;
        if number.is_finite() {
            self.stretches[stretch].0 += number;
            self.stretches[stretch].1 += 1;
        }
        Ok(())
    }
}

/// The sink behind `tallyboard ls`.
#[derive(Default)]
pub struct Overview {
    catalog: Catalog<Line>,
    judge: Judge,
}

impl Overview {
    /// Each tag and kind so far.
    pub fn lines(&self) -> impl Iterator<Item = (&str, Kind, &Line)> {
        let series = self.catalog.series.iter();
        series.map(|series| (&*series.tag, series.kind, &series.state))
    }

    /// Ends a pass, and says whether [`Self::left_out`] needs the run to be read again.
    pub fn end_pass(&mut self) -> Result<bool> {
        let again = self.judge.verdict().is_none() && self.judge.rewind()?.may_supersede();
        if again {
            self.catalog.rewind();
            (self.catalog.series.iter_mut()).for_each(|series| series.state = Line::default());
        }
        Ok(again)
    }

    /// The superseded values, which the lines include.
    pub fn left_out(&self) -> Result<Vec<LeftOut>> {
        self.catalog.left_out()
    }
}

impl Sink for Overview {
    #[inline(always)]
    fn take(&mut self, record: &Record<'_>) -> Result<()> {
        self.judge.see(record)?;
        let in_values: usize = record.values.iter().map(|value| value.encoded.len()).sum();
        let mut shared = record.framed.len() - in_values;
        for (place, value) in record.values.iter().enumerate() {
            let number = self.catalog.file(value, |_| Ok(Line::default()))?;
            let series = &mut self.catalog.series[number];
            series.superseded += u64::from(self.judge.fate(number, series.kind)? != Fate::Kept);
            // Most events have one value, and a division is slow.
            let (line, rest) = (&mut series.state, record.values.len() - place);
            let share = if rest == 1 { shared } else { shared / rest };
            shared -= share;
            line.count += 1;
            line.bytes += (value.encoded.len() + share) as u64;
            line.last_step = record.event.step;
            if series.kind == Kind::Scalar
                && let Ok(Decoded::Number(number)) = decode(Kind::Scalar, value)
            {
                line.add(number)?;
            }
        }
        Ok(())
    }
}
