//! Sizes and durations, as people type and read them.

use std::time::Duration;

use crate::{Error, Result};

/// One mebibyte, in bytes.
pub const MIB: u64 = 1 << 20;
/// One gibibyte, in bytes.
pub const GIB: u64 = 1 << 30;

/// Splits `1.5 GiB` into the number, the unit, and whatever follows.
fn quantity(text: &str) -> Option<(f64, &str, &str)> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, rest) = text.split_at(digits);
    let rest = rest.trim_start();
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
    Some((number.parse().ok()?, unit, rest.trim_start()))
}

/// Reads a size such as `512m`, `512MiB` or `1.5G`. As in Docker, every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64> {
    let bytes = || {
        let lower = text.trim().to_lowercase();
        let (number, unit, "") = quantity(&lower)? else { return None };
        let shift = match unit {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return None,
        };
        let bytes = number * (1u64 << shift) as f64;
        (bytes < i64::MAX as f64).then_some(bytes as u64)
    };
    bytes().ok_or_else(|| {
        Error::invalid(format!("`{text}` is not a size"))
            .with_hint("write a number and a unit, such as `512m`, `512MiB` or `1.5G`")
    })
}

/// Reads a duration such as `90`, `90s`, `15m` or `1h30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = || {
        let lower = text.trim().to_lowercase();
        let (mut rest, mut seconds) = (lower.as_str(), 0.0);
        loop {
            let (number, unit, after) = quantity(rest)?;
            seconds += number
                * match unit {
                    // `1h30` could mean minutes or seconds.
                    "" if rest == lower && after.is_empty() => 1.0,
                    "ms" => 0.001,
                    "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                    "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                    "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
                    "d" | "day" | "days" => 86_400.0,
                    _ => return None,
                };
            if after.is_empty() {
                return Duration::try_from_secs_f64(seconds).ok();
            }
            rest = after;
        }
    };
    duration().ok_or_else(|| {
        Error::invalid(format!("`{text}` is not a duration"))
            .with_hint("write seconds, or a number and a unit, such as `90`, `90s` or `15m`")
    })
}

/// Writes a size in the largest unit that keeps it at 1 or more, such as `256 MiB` or `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let step = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let tenths = (u128::from(bytes) * 10 + (1 << (10 * step)) / 2) >> (10 * step);
    match tenths % 10 {
        0 => format!("{} {}", tenths / 10, UNITS[step]),
        tenth => format!("{}.{tenth} {}", tenths / 10, UNITS[step]),
    }
}

/// Writes a duration in at most two units, such as `45s`, `15m` or `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    const UNITS: [(u128, &str); 5] =
        [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];
    let mut rest = duration.as_millis();
    let largest = UNITS.iter().position(|(unit, _)| rest >= *unit).unwrap_or(3);
    let mut text = String::new();
    for (unit, name) in UNITS[largest..].iter().take(if largest < 3 { 2 } else { 1 }) {
        if rest >= *unit || text.is_empty() {
            text += &format!("{}{name}", rest / unit);
        }
        rest %= unit;
    }
    text
}

/// The time, in milliseconds since the Unix epoch.
pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_typed() {
        for text in ["512m", "512M", "512MiB", "512 MB", "512Mi", "0.5G", " .5g ", "536870912"] {
            assert_eq!(parse_size(text), Ok(512 * MIB), "{text}");
        }
        for text in ["", "m", "-1", "1x", "1.2.3g", "1g2", "1,5G", "1e9", "nan", "9999999999t"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_are_read_as_typed() {
        for text in ["90", "90s", "90 S", "1.5m", "1m30s", "1 min 30 sec", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "s", "-1", "1h30", "1 2s", "5x", "inf", &"9".repeat(30)] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_are_written_briefly() {
        let written = [0, 250, 1500, 900_000, 5_430_000].map(Duration::from_millis);
        assert_eq!(written.map(format_duration), ["0s", "250ms", "1s", "15m", "1h30m"]);
    }

    #[test]
    fn sizes_are_written_briefly() {
        let written = [0, 1023, 256 * MIB, 3 * GIB / 2].map(format_size);
        assert_eq!(written, ["0 B", "1023 B", "256 MiB", "1.5 GiB"]);
    }
}
