//! The halves of the calls, on the host.
//!
//! After a failure a peer may still be writing the inbox, and a caller's symmetric buffer may change at any time. So each number is read
//! once, and is checked before it is used.

use std::ptr::with_exposed_provenance_mut as pointer;

use tutti::{Communicator, DType, Error, Result};

use super::exchange::{BAD_ID, BAD_ORIGIN, Exchange, Field, Half, NO_RESULT, TOO_MANY_ROWS};
use crate::GROUP;
use crate::rows::Rows;

/// # Safety
/// The exchange must have been checked, and its buffers be lent. That holds for every method in this file.
pub(super) unsafe fn run(comm: &Communicator, dtype: DType, exchange: &Exchange, half: Half) -> Result<()> {
    let rows = Rows { simd: tutti::chosen_simd()?, dtype };
    let received_turn = exchange.layout.scratch;
    // SAFETY: passed on, and only this rank uses the word that opens its scratch.
    unsafe {
        let on_host = OnHost { comm, exchange, rows, turn: read::<u32>(received_turn, 0).wrapping_add(1) };
        if matches!(half, Half::ReceiveTokens | Half::ReceiveResults) {
            write(received_turn, 0, on_host.turn);
        }
        rows.simd.vectorize(
            #[inline(always)]
            || match half {
                Half::SendTokens => on_host.send_tokens(),
                Half::ReceiveTokens => on_host.receive_tokens(),
                Half::SendResults => on_host.send_results(),
                Half::ReceiveResults => on_host.receive_results(),
            },
        )
    }
}

/// # Safety
/// The list must be aligned, and have that entry.
unsafe fn read<T>(list: usize, index: usize) -> T {
    // SAFETY: passed on.
    unsafe { pointer::<T>(list).add(index).read_volatile() }
}

/// # Safety
/// As for [`read`].
unsafe fn write<T>(list: usize, index: usize, value: T) {
    // SAFETY: passed on.
    unsafe { pointer::<T>(list).add(index).write_volatile(value) }
}

/// # Safety
/// Both must have so many bytes, and lie apart.
unsafe fn copy(from: usize, to: usize, bytes: u32) {
    if bytes > 0 {
        // SAFETY: passed on.
        unsafe { pointer::<u8>(to).copy_from_nonoverlapping(pointer(from), bytes as usize) }
    }
}

impl Field {
    /// The caller's, for a token or a row.
    fn of(&self, index: usize) -> usize {
        self.buffer + index * self.bytes as usize
    }
}

struct OnHost<'a> {
    comm: &'a Communicator,
    exchange: &'a Exchange,
    rows: Rows,
    turn: u32,
}

impl OnHost<'_> {
    #[cold]
    fn fail(&self, text: &str, numbers: [i64; 2]) -> Error {
        self.comm.fail(
            numbers.iter().fold(text.to_owned(), |text, number| text.replacen("{}", &number.to_string(), 1)),
        )
    }

    /// Tells each rank how many of the records with these destinations are its. Returns the number of each one's first in the outbox.
    unsafe fn count_records(&self, destinations: impl Iterator<Item = u32>) -> Vec<u32> {
        let mut counts = vec![0; self.exchange.layout.ranks as usize];
        destinations.for_each(|rank| counts[rank as usize] += 1);
        for (rank, count) in (0..).zip(&counts) {
            // SAFETY: the count is this rank's to write.
            unsafe { write(self.exchange.outgoing_count(rank, self.turn), 0, *count as u64) };
        }
        tutti::packed(counts).into_iter().map(|records| records.start as u32).collect()
    }

    /// How many records a rank has sent, but at most `most`.
    unsafe fn count_from(&self, rank: u32, most: u32) -> u32 {
        let layout = &self.exchange.layout;
        // SAFETY: there is a count for each rank.
        unsafe { read::<u64>(layout.in_half(layout.rank, layout.counts_at, self.turn), rank as usize) }
            .min(most.into()) as u32
    }

    #[inline(always)]
    unsafe fn send_tokens(&self) -> Result<()> {
        let (exchange @ Exchange { layout, fields, .. }, top_k) =
            (self.exchange, self.exchange.layout.top_k as usize);
        // SAFETY: a token goes to a rank once, and each has room for `max_tokens` from this one.
        unsafe {
            let ids = Vec::from_iter((0..exchange.tokens * top_k).map(|at| read::<i32>(exchange.ids, at)));
            if let Some(at) =
                ids.iter().position(|id| !(-1..(layout.ranks * layout.local_experts) as i32).contains(id))
            {
                return Err(self.fail(BAD_ID, [ids[at].into(), (at / top_k) as i64]));
            }
            let rank_of = |id: i32| u32::try_from(id).ok().map(|id| id / layout.local_experts);
            // A choice sends its token, unless an earlier one has sent it to that rank.
            let destination = |at: usize| {
                rank_of(ids[at])
                    .filter(|rank| ids[at - at % top_k..at].iter().all(|id| rank_of(*id) != Some(*rank)))
            };
            let destinations = Vec::from_iter((0..ids.len()).map(destination));
            let mut next = self.count_records(destinations.iter().copied().flatten());
            if layout.is_direct() {
                next.fill(layout.rank * layout.max_tokens);
            }
            let mut values = vec![0.0; if exchange.quantizes() { layout.width as usize } else { 0 }];
            for (token, destinations) in destinations.chunks(top_k).enumerate() {
                let mut first = None;
                for &rank in destinations.iter().flatten() {
                    let record = exchange.outgoing(rank, next[rank as usize], self.turn);
                    next[rank as usize] += 1;
                    if let Some(first) = first {
                        copy(first, record, exchange.record_bytes);
                        continue;
                    }
                    first = Some(record);
                    if exchange.quantizes() {
                        self.rows.load(fields[0].buffer + token * layout.row_bytes as usize, &mut values);
                        self.rows.quantize_groups(
                            &mut values,
                            GROUP,
                            record,
                            record + fields[1].offset as usize,
                        );
                    }
                    for field in &fields[if exchange.quantizes() { 2 } else { 0 }..] {
                        copy(field.of(token), record + field.offset as usize, field.bytes);
                    }
                    let trailer =
                        [token as i32].into_iter().chain(ids[token * top_k..][..top_k].iter().copied());
                    trailer
                        .enumerate()
                        .for_each(|(at, word)| write(record + exchange.trailer_at as usize, at, word));
                }
            }
        }
        Ok(())
    }

    unsafe fn receive_tokens(&self) -> Result<()> {
        let exchange @ Exchange { layout, .. } = self.exchange;
        // SAFETY: the counts keep the records within the inbox, and no row is written before all are known to fit.
        unsafe {
            // Each expert's rows, as their origins and their records.
            let mut groups = vec![Vec::new(); layout.local_experts as usize];
            let mut next = 0;
            for source in 0..layout.ranks {
                let first = if layout.is_direct() { source * layout.max_tokens } else { next };
                next = first + self.count_from(source, layout.max_tokens);
                for record in (first..next).map(|number| exchange.incoming(number, self.turn)) {
                    let word = |at: u32| read::<u32>(record + exchange.trailer_at as usize, at as usize);
                    let first_origin =
                        (source * layout.max_tokens + word(0).min(layout.max_tokens - 1)) * layout.top_k;
                    for choice in 0..layout.top_k {
                        if let Some(group) =
                            groups
                                .get_mut(word(1 + choice).wrapping_sub(layout.rank * layout.local_experts)
                                    as usize)
                        {
                            group.push(((first_origin + choice) as i32, record));
                        }
                    }
                }
            }
            let places = tutti::packed(
                groups.iter().map(|group| group.len().next_multiple_of(layout.alignment as usize)),
            );
            let total = places.last().map_or(0, |last| last.end);
            if total > layout.max_rows as usize {
                return Err(self.fail(TOO_MANY_ROWS, [total as i64, layout.max_rows.into()]));
            }
            pointer::<i32>(exchange.origins).write_bytes(0xff, layout.max_rows as usize);
            write(exchange.offsets, groups.len(), total as i32);
            for (expert, (group, rows)) in groups.iter().zip(places).enumerate() {
                write(exchange.counts, expert, group.len() as i32);
                write(exchange.offsets, expert, rows.start as i32);
                for field in exchange.fields.iter().filter(|field| field.bytes > 0) {
                    rows.clone().zip(group).for_each(|(row, (_, record))| {
                        copy(record + field.offset as usize, field.of(row), field.bytes)
                    });
                    pointer::<u8>(field.of(rows.start + group.len()))
                        .write_bytes(0, (rows.len() - group.len()) * field.bytes as usize);
                }
                rows.zip(group).for_each(|(row, (origin, _))| write(exchange.origins, row, *origin));
            }
        }
        Ok(())
    }

    unsafe fn send_results(&self) -> Result<()> {
        let exchange @ Exchange { layout, fields: [rows, ..], .. } = self.exchange;
        // SAFETY: an inbox has room for every slot, and the outbox for every row.
        unsafe {
            let total = read::<u32>(exchange.offsets, layout.local_experts as usize).min(layout.max_rows);
            let origins = (0..total as usize).map(|row| (row, read::<u32>(exchange.origins, row)));
            let origins = Vec::from_iter(origins.filter(|(_, origin)| *origin as i32 != -1));
            if let Some(&(row, origin)) =
                origins.iter().find(|(_, origin)| origin / layout.slots() >= layout.ranks)
            {
                return Err(self.fail(BAD_ORIGIN, [row as i64, (origin as i32).into()]));
            }
            let mut next = self.count_records(origins.iter().map(|(_, origin)| origin / layout.slots()));
            for (row, origin) in origins {
                let (rank, slot) = (origin / layout.slots(), origin % layout.slots());
                let record = exchange.outgoing(
                    rank,
                    if layout.is_direct() { slot } else { next[rank as usize] },
                    self.turn,
                );
                next[rank as usize] += 1;
                copy(rows.of(row), record, rows.bytes);
                write(record + exchange.trailer_at as usize, 0, [slot, self.turn]);
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn receive_results(&self) -> Result<()> {
        let exchange @ Exchange { layout, fields: [output, ..], .. } = self.exchange;
        let top_k = layout.top_k as usize;
        // SAFETY: every record that is read lies within the inbox.
        unsafe {
            let trailer = |number| {
                read::<[u32; 2]>(exchange.incoming(number, self.turn) + exchange.trailer_at as usize, 0)
            };
            let mut places = Vec::from_iter(0..(exchange.tokens * top_k) as u32);
            if !layout.is_direct() {
                let count: u32 = (0..layout.ranks).map(|rank| self.count_from(rank, layout.slots())).sum();
                for number in 0..count.min(layout.slots()) {
                    places.get_mut(trailer(number)[0] as usize).into_iter().for_each(|place| *place = number);
                }
            }
            let [mut sums, mut values] = [(); 2].map(|()| vec![0.0; layout.width as usize]);
            for token in 0..exchange.tokens {
                sums.fill(0.0);
                for (slot, &place) in places.iter().enumerate().skip(token * top_k).take(top_k) {
                    let id = read::<i32>(exchange.ids, slot);
                    if id == -1 {
                        continue;
                    }
                    if trailer(place) != [slot as u32, self.turn] {
                        return Err(self.fail(NO_RESULT, [id.into(), token as i64]));
                    }
                    let weight =
                        if exchange.weights == 0 { 1.0 } else { read::<f32>(exchange.weights, slot) };
                    self.rows.load(exchange.incoming(place, self.turn), &mut values);
                    sums.iter_mut().zip(&values).for_each(|(sum, value)| *sum += weight * value);
                }
                self.rows.store(&sums, output.of(token));
            }
        }
        Ok(())
    }
}
