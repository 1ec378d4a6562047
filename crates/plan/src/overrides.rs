//! A user's changes to the selection table.

use crate::tuning::MIB;
use crate::{ParseError, Protocol, parse_bytes};

/// A user's changes to the table. It parses from a list such as `inline=64K, lanes=16`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    /// The protocol to use wherever it is able, with staged for the rest.
    pub protocol: Option<Protocol>,
    /// `inline`: the largest inline message.
    pub inline_up_to: Option<u64>,
    /// `one-shot`: the largest staged message that takes one shot.
    pub one_shot_up_to: Option<u64>,
    /// `lanes`: the most channels, or thread blocks, that a rank's kernel has.
    pub channels: Option<u64>,
    /// `chunk`: the least that is worth another thread block.
    pub chunk: Option<u64>,
    /// `scratch`: a rank's memory for staging.
    pub scratch: Option<u64>,
    /// How many times to halve the scratch memory, up to [`Self::MOST_SCRATCH_LEVEL`].
    pub scratch_level: u32,
}

impl Overrides {
    /// Beyond this, staging would be mostly waiting.
    pub const MOST_SCRATCH_LEVEL: u32 = 7;
    /// The names of the [`fields`](Self::fields).
    pub const KEYS: [&str; 5] = ["inline", "one-shot", "lanes", "chunk", "scratch"];

    /// What a user or a tuner may set.
    pub fn fields(&mut self) -> [&mut Option<u64>; 5] {
        [
            &mut self.inline_up_to,
            &mut self.one_shot_up_to,
            &mut self.channels,
            &mut self.chunk,
            &mut self.scratch,
        ]
    }

    /// Sets a field from text.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ParseError> {
        const RANGES: [(u64, u64); 5] =
            [(0, u64::MAX), (0, u64::MAX), (1, 1024), (1, 1024 * MIB), (1, 1024 * MIB)];
        let (key, value) = (key.trim(), value.trim());
        let index = Self::KEYS.iter().position(|known| known.eq_ignore_ascii_case(&key.replace('_', "-")));
        let index = index.ok_or_else(|| {
            ParseError(format!("`{key}` is not a key; the keys are {}", Self::KEYS.join(", ")))
        })?;
        let ((least, most), number) = (RANGES[index], parse_bytes(value)?);
        if !(least..=most).contains(&number) {
            return Err(ParseError(format!("`{key}={value}` is outside {least} to {most}")));
        }
        *self.fields()[index] = Some(number);
        Ok(())
    }
}

/// As it is parsed.
impl std::fmt::Display for Overrides {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let entries = Self::KEYS.into_iter().zip({ *self }.fields().map(|field| *field));
        let entries: Vec<_> = entries.filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect();
        f.write_str(&entries.join(","))
    }
}

impl std::str::FromStr for Overrides {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut overrides = Self::default();
        for entry in text.split(',').filter(|entry| !entry.trim().is_empty()) {
            let (key, value) = entry.split_once('=').unwrap_or((entry, ""));
            overrides.set(key, value)?;
        }
        Ok(overrides)
    }
}
