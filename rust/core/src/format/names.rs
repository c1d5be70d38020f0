//! The names of event files: `events.out.tfevents.<seconds>.<origin>.<counter><suffix>`.
//!
//! Readers take a directory's files in string order, so a later file must sort later. Both numbers
//! therefore have a fixed width.

/// Readers take any file or directory with this in its name for an event file.
pub const MARK: &str = "tfevents";
/// Counters are below this.
pub const COUNTER_END: u64 = 1_000_000;

const PREFIX: &str = "events.out.tfevents.";
const SECONDS_DIGITS: usize = 10;
const COUNTER_DIGITS: usize = 6;
const TOKEN_DIGITS: usize = 8;
const FRACTION_DIGITS: usize = 6;

/// The part of a name before the counter. `origin` tells this writer from all others.
pub fn stem(seconds: u64, origin: &str) -> String {
    format!("{PREFIX}{seconds:0SECONDS_DIGITS$}.{origin}")
}

/// A whole name.
pub fn numbered(stem: &str, counter: u64, suffix: &str) -> String {
    format!("{stem}.{counter:0COUNTER_DIGITS$}{suffix}")
}

/// The time in the name of an event file of any writer.
pub fn seconds_of(name: &str) -> Option<u64> {
    let digits = name.strip_prefix(PREFIX)?.get(..SECONDS_DIGITS)?;
    digits.parse().ok()
}

/// The stem and the suffix for copies of the file `name`, which tallyboard wrote. They sort after
/// the name `after`, and `token` tells them from the copies that anyone else makes.
pub fn stem_for_copies<'a>(name: &'a str, after: &str, token: &str) -> Option<(String, &'a str)> {
    let earliest = seconds_of(after).map_or(0, |seconds| seconds + 1);
    let seconds = seconds_of(name)?.max(earliest);
    let (origin, suffix) = origin_and_suffix(name.get(PREFIX.len() + SECONDS_DIGITS + 1..)?)?;
    Some((stem(seconds, &format!("{origin}.{token}")), suffix))
}

/// For a file that came through a spool, the part of its name before the counter. The files that
/// share it are the pieces of one log, and each goes on where the one before ends.
pub fn series_of(name: &str) -> Option<&str> {
    let are = |text: &str, radix| !text.is_empty() && text.chars().all(|c| c.is_digit(radix));
    name.rmatch_indices('.').find_map(|(dot, _)| {
        let (stem, counter) = (&name[..dot], name[dot + 1..].split('.').next()?);
        let mut parts = stem.rsplit('.');
        let (last, number) = (parts.next()?, parts.next()?);
        // The stem ends in a process id and a token, or for a late spool in a time with a fraction.
        let is_stem = match number.len() {
            SECONDS_DIGITS => last.len() == FRACTION_DIGITS && are(last, 10),
            _ => last.len() == TOKEN_DIGITS && are(last, 16),
        };
        let is_counter = counter.len() == COUNTER_DIGITS && are(counter, 10);
        (is_stem && are(number, 10) && is_counter).then_some(stem)
    })
}

/// Splits at the counter. Both sides may have dots, but the origin ends in a process id.
fn origin_and_suffix(rest: &str) -> Option<(&str, &str)> {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
    rest.match_indices('.').find_map(|(dot, _)| {
        let (counter, suffix) = rest[dot + 1..].split_at_checked(COUNTER_DIGITS)?;
        let (_, pid) = rest[..dot].rsplit_once('.')?;
        (is_number(pid) && is_number(counter)).then_some((&rest[..dot], suffix))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_keep_the_origin_and_the_suffix_and_sort_later() {
        let name = numbered(&stem(50, "a.b.77"), 3, ".v2.000001");
        assert_eq!(
            name,
            "events.out.tfevents.0000000050.a.b.77.000003.v2.000001"
        );
        for (after, seconds) in [(String::new(), 50), (stem(60, "z"), 61)] {
            let expected = (stem(seconds, "a.b.77.token"), ".v2.000001");
            assert_eq!(stem_for_copies(&name, &after, "token"), Some(expected));
        }
        assert_eq!(stem_for_copies(&stem(50, "host.1.0"), "", "token"), None);
    }

    #[test]
    fn only_the_copies_of_one_log_are_a_series() {
        let name = numbered(&stem(50, "node.77"), 3, ".0");
        let (stem, suffix) = stem_for_copies(&name, "", "0a1b2c3d").unwrap();
        assert_eq!(series_of(&numbered(&stem, 12, suffix)), Some(&*stem));
        let late = format!("{}.1700000000.250000", numbered(&stem, 12, suffix));
        assert_eq!(series_of(&numbered(&late, 0, suffix)), Some(&*late));
        assert_eq!(series_of(&name), None);
        assert_eq!(
            series_of("events.out.tfevents.1700000000.deadbeef.123456.0"),
            None
        );
    }
}
