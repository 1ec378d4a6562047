//! Memory that holds symbols in place of data.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Input,
    Wide,
    Result,
    /// Of a rank that is not traced. All such bytes are alike.
    Blank,
}

/// Bytes that hold what a subtree's inputs have become.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Symbol {
    pub(super) ranks: Range<usize>,
    pub(super) form: Form,
    /// Its bytes, within those inputs as they would be if all were in this form.
    pub(super) span: Span,
}

/// Symbols by their addresses. Neighbours that continue each other are one.
#[derive(Default)]
pub(super) struct Memory(BTreeMap<u64, Symbol>);

impl Memory {
    pub(super) fn read(&self, mut at: u64, len: u64) -> Result<Vec<Symbol>, String> {
        let (end, mut symbols) = (at + len, Vec::new());
        while at < end {
            let found =
                self.0.range(..=at).next_back().filter(|(start, symbol)| at < **start + symbol.span.len);
            let (start, symbol) = found.ok_or_else(|| format!("reads byte {at:#x}, which holds nothing"))?;
            let part = symbol.part(at - start, end - at);
            at += part.span.len;
            symbols.push(part);
        }
        Ok(symbols)
    }

    fn erase(&mut self, range: Range<u64>) {
        while let Some((&start, symbol)) = self.0.range(..range.end).next_back()
            && range.start.max(start) < range.end.min(start + symbol.span.len)
        {
            let symbol = symbol.clone();
            let _ = self.0.remove(&start);
            let before = symbol.part(0, range.start.saturating_sub(start));
            let kept = [(start, before), (range.end, symbol.part(range.end - start, u64::MAX))];
            self.0.extend(kept.into_iter().filter(|(_, symbol)| symbol.span.len > 0));
        }
    }

    pub(super) fn write(&mut self, mut at: u64, symbols: impl IntoIterator<Item = Symbol>) {
        for symbol in symbols.into_iter().filter(|symbol| symbol.span.len > 0) {
            let end = at + symbol.span.len;
            self.erase(at..end);
            self.0.insert(at, symbol);
            [end, at].into_iter().for_each(|seam| self.join(seam));
            at = end;
        }
    }

    fn join(&mut self, seam: u64) {
        let Some(right) = self.0.get(&seam).cloned() else { return };
        if let Some((start, left)) = self.0.range_mut(..seam).next_back()
            && start + left.span.len == seam
            && (left.span.start + left.span.len == right.span.start || left.form == Form::Blank)
            && (&left.ranks, left.form) == (&right.ranks, right.form)
        {
            left.span.len += right.span.len;
            self.0.remove(&seam);
        }
    }
}

impl Symbol {
    pub(super) fn blank(len: u64) -> Self {
        Self { ranks: 0..0, form: Form::Blank, span: Span { start: 0, len } }
    }

    fn part(&self, offset: u64, most: u64) -> Self {
        let span = self.span.part(offset, most);
        if self.form == Form::Blank { Self::blank(span.len) } else { Self { span, ..self.clone() } }
    }
}

/// The reads and writes of one rank's memory that nothing orders.
#[derive(Default)]
pub(super) struct Accesses(Vec<(u64, u64, bool)>);

impl Accesses {
    pub(super) fn note(&mut self, start: u64, len: u64, writes: bool) {
        match self.0.last_mut() {
            Some(last) if (last.1, last.2) == (start, writes) => last.1 += len,
            _ => self.0.extend((len > 0).then_some((start, start + len, writes))),
        }
    }

    /// Forgets them, and returns a byte that one writes and another uses. Two writes are in order if `are_owners`.
    pub(super) fn take_race(&mut self, are_owners: bool) -> Option<u64> {
        let (mut all, mut read_up_to, mut written_up_to) = (std::mem::take(&mut self.0), 0, 0);
        all.sort_unstable();
        for (start, end, writes) in all {
            if start < written_up_to && !(writes && are_owners) || writes && start < read_up_to {
                return Some(start);
            }
            let reached = if writes { &mut written_up_to } else { &mut read_up_to };
            *reached = end.max(*reached);
        }
        None
    }
}
