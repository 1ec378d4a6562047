//! Reading names and sizes as people type them.

use std::fmt;

/// Text that is not one of the expected names or numbers. The message lists what would do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError(pub(crate) String);

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ParseError {}

/// Defines an enum whose values have a name, and any number of other spellings that parse too.
macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident, $what:literal {
        $($(#[$doc:meta])* $variant:ident = $text:literal $(| $alias:literal)*,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            /// Every value, in the order of its discriminant.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::ParseError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($text $(| $alias)* => Ok(Self::$variant),)*
                    _ => {
                        let choices = [$($text),*].join(", ");
                        Err($crate::ParseError(format!("`{text}` is not {}; use one of {choices}", $what)))
                    }
                }
            }
        }
    };
}
pub(crate) use named_enum;

/// Reads a size in bytes, such as `8`, `1k`, `1KiB` or `1.5 MB`. As in nccl-tests, every unit is a power of 1024.
pub fn parse_bytes(text: &str) -> Result<u64, ParseError> {
    let refuse = |why: &str| ParseError(format!("`{text}` {why}; write a size like 8, 32K, 1MiB or 1.5 GB"));
    let lower = text.trim().to_ascii_lowercase().replace('_', "");
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "ki" | "kb" | "kib" => 10,
        "m" | "mi" | "mb" | "mib" => 20,
        "g" | "gi" | "gb" | "gib" => 30,
        "t" | "ti" | "tb" | "tib" => 40,
        _ => return Err(refuse("is not a size")),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| refuse("is not a size"))?;
    let scale = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    match digits.checked_mul(1 << shift).zip(scale) {
        Some((scaled, scale)) if scaled % scale != 0 => Err(refuse("is not a whole number of bytes")),
        scaled => scaled
            .and_then(|(scaled, scale)| u64::try_from(scaled / scale).ok())
            .ok_or_else(|| refuse("is too large")),
    }
}

/// Writes a size as [`parse_bytes`] reads it, in the largest unit that divides it.
pub fn name_bytes(bytes: u64) -> String {
    let steps = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!("{}{}", bytes >> (10 * steps), ["", "K", "M", "G", "T"][steps as usize])
}

/// Names ascending ranks for a message: `rank 2`, `ranks 0, 1 and 3`, `ranks 0 to 5 and 7`.
pub fn name_ranks(ranks: &[usize]) -> String {
    let mut parts = Vec::new();
    for run in ranks.chunk_by(|a, b| a + 1 == *b) {
        match run {
            [first, _, _, .., last] => parts.push(format!("{first} to {last}")),
            _ => parts.extend(run.iter().map(usize::to_string)),
        }
    }
    match parts.split_last() {
        None => "no rank".to_owned(),
        Some((only, [])) if ranks.len() == 1 => format!("rank {only}"),
        Some((only, [])) => format!("ranks {only}"),
        Some((last, others)) => format!("ranks {} and {last}", others.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::{name_ranks, parse_bytes};

    #[test]
    fn ranks_are_named_briefly() {
        assert_eq!(name_ranks(&[2]), "rank 2");
        assert_eq!(name_ranks(&[0, 1, 3]), "ranks 0, 1 and 3");
        assert_eq!(name_ranks(&[0, 1, 2, 3, 4, 5, 7]), "ranks 0 to 5 and 7");
        assert_eq!(name_ranks(&[4, 5, 6, 7]), "ranks 4 to 7");
    }

    #[test]
    fn sizes_read_as_people_type_them() {
        let sizes = [("8", 8), ("0", 0), ("1k", 1024), ("1K", 1024), ("1KiB", 1024), (" 1 MB ", 1 << 20)];
        for (text, bytes) in sizes.into_iter().chain([("1.5g", 3 << 29), ("1_024 B", 1024), (".5k", 512)]) {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused_with_its_reason() {
        let refused = [("", "not a size"), ("k", "not a size"), ("-1", "not a size"), ("1x", "not a size")];
        let more = [("1.2.3", "not a size"), ("0.3", "whole number"), ("99999999T", "too large")];
        for (text, reason) in refused.into_iter().chain(more) {
            assert!(parse_bytes(text).unwrap_err().to_string().contains(reason), "{text}");
        }
    }
}
