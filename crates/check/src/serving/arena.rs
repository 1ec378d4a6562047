//! Buffers between guard bytes, each with what it must hold after a call.

use anyhow::Result;
use tutti::DType;
use tutti_serving::raw::Buffer;

use crate::memory::{Place, READ_LIMIT, Span};

const POISON: u8 = 0xa5;
const GUARD: usize = 256;

/// The buffers of one rank's case.
pub struct Arena {
    span: Span,
    /// Each buffer is shifted by about so many elements.
    skew: Option<usize>,
    /// All of its bytes so far, before the call.
    before: Vec<u8>,
    outputs: Vec<Expected>,
}

struct Expected {
    name: &'static str,
    start: usize,
    len: usize,
    dtype: DType,
    /// Its first bytes. The rest must stay as they were.
    bytes: Vec<u8>,
}

impl Arena {
    pub(super) fn new(span: Span, skew: Option<usize>) -> Self {
        Self { span, skew, before: vec![POISON; GUARD], outputs: Vec::new() }
    }

    /// Adds a buffer that starts with these bytes, and returns where.
    pub(super) fn add(&mut self, dtype: DType, bytes: &[u8], len: usize) -> (usize, usize) {
        let skew = self.skew.map_or(0, |skew| (skew + self.before.len() / GUARD) % 5);
        let start = self.before.len().next_multiple_of(GUARD) + skew * dtype.size();
        self.before.resize(start + len + GUARD, POISON);
        self.before[start..][..bytes.len()].copy_from_slice(bytes);
        (start, len)
    }

    pub(super) fn buffer(&self, (start, len): (usize, usize)) -> Buffer {
        Buffer::new(self.span.part(start, len).address(), len)
    }

    pub(super) fn input(&mut self, dtype: DType, bytes: &[u8]) -> Buffer {
        let place = self.add(dtype, bytes, bytes.len());
        self.buffer(place)
    }

    /// Notes that the call must leave these bytes at the start of a buffer.
    pub(super) fn expect(
        &mut self,
        name: &'static str,
        dtype: DType,
        (start, len): (usize, usize),
        bytes: Vec<u8>,
    ) -> Buffer {
        self.outputs.push(Expected { name, start, len, dtype, bytes });
        self.buffer((start, len))
    }

    pub(super) fn output(&mut self, name: &'static str, dtype: DType, len: usize, bytes: Vec<u8>) -> Buffer {
        let place = self.add(dtype, &[], len);
        self.expect(name, dtype, place, bytes)
    }

    pub(super) fn write(&self, place: &Place) -> Result<()> {
        place.write(&self.before, self.span)
    }

    fn read(&self, place: &mut Place) -> Result<Vec<u8>> {
        let mut all = Vec::with_capacity(self.before.len());
        for start in (0..self.before.len()).step_by(READ_LIMIT) {
            all.extend(place.read(self.span.part(start, READ_LIMIT.min(self.before.len() - start)))?);
        }
        Ok(all)
    }

    /// What the call has left in the output with this name.
    pub fn found(&self, place: &mut Place, name: &str) -> Result<Vec<u8>> {
        let all = self.read(place)?;
        Ok(self
            .outputs
            .iter()
            .filter(|output| output.name == name)
            .flat_map(|output| &all[output.start..][..output.len])
            .copied()
            .collect())
    }

    /// Counts the wrong elements of the outputs, and the bytes that have changed anywhere else.
    pub fn count_wrong(&self, place: &mut Place) -> Result<u64> {
        let found = self.read(place)?;
        let wrong_in = |Expected { start, dtype, bytes, .. }: &Expected| {
            tutti_reference::differences(*dtype, &found[*start..][..bytes.len()], bytes).count() as u64
        };
        Ok(self.outputs.iter().map(wrong_in).sum::<u64>()
            + self.count_changed(found, |output| output.bytes.len()))
    }

    /// After a failure, counts the bytes that have changed outside the outputs.
    pub fn count_harmed(&self, place: &mut Place) -> Result<u64> {
        Ok(self.count_changed(self.read(place)?, |output| output.len))
    }

    /// Counts the bytes that have changed at all.
    pub fn count_touched(&self, place: &mut Place) -> Result<u64> {
        Ok(self.count_changed(self.read(place)?, |_| 0))
    }

    fn count_changed(&self, mut found: Vec<u8>, may_change: fn(&Expected) -> usize) -> u64 {
        for range in self.outputs.iter().map(|output| output.start..output.start + may_change(output)) {
            found[range.clone()].copy_from_slice(&self.before[range]);
        }
        tutti_reference::differences(DType::U8, &found, &self.before).count() as u64
    }
}
