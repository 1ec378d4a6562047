//! A call's buffers, and the checks that refuse them before anything is written.

use std::fmt::Display;
use std::ops::Range;

use tutti::raw::Queue;
use tutti::{Communicator, Error, Memory, Result};
use tutti_base::op::overlap;

/// Some memory of a call. The default stands for none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    start: usize,
    /// None if the caller vouches for the size.
    bytes: Option<usize>,
}

impl Buffer {
    /// So many bytes, which the call compares with what it needs.
    pub fn new<T>(start: *const T, bytes: usize) -> Self {
        Self { start: start.expose_provenance(), bytes: Some(bytes) }
    }

    /// As many bytes as the call needs. A null pointer stands for none.
    pub fn unchecked<T>(start: *const T) -> Self {
        Self { start: start.expose_provenance(), bytes: None }
    }

    pub(crate) fn is_given(self) -> bool {
        self.start != 0 || self.bytes.is_some()
    }

    /// How many whole pieces of this size it holds.
    pub(crate) fn pieces(self, bytes: usize) -> usize {
        self.bytes.unwrap_or(0) / bytes
    }
}

/// The elements that a buffer must hold: how many, and the size of each.
pub(crate) type Extent = (usize, usize);

#[derive(Default)]
struct Used {
    name: &'static str,
    addresses: Range<usize>,
    is_written: bool,
}

/// More than any call has.
const MAX_BUFFERS: usize = 17;

/// Collects the buffers of one call.
pub(crate) struct Checks<'a> {
    comm: &'a Communicator,
    call: &'static str,
    used: [Used; MAX_BUFFERS],
    count: usize,
}

impl<'a> Checks<'a> {
    pub(crate) fn new(comm: &'a Communicator, call: &'static str) -> Self {
        Self { comm, call, used: Default::default(), count: 0 }
    }

    pub(crate) fn refuse<T>(&self, why: impl Display) -> Result<T> {
        Err(Error::refusal(self.call, self.comm.rank(), why))
    }

    /// Returns the address of a buffer that the call reads.
    pub(crate) fn input(&mut self, name: &'static str, buffer: Buffer, extent: Extent) -> Result<usize> {
        self.add(name, buffer, extent, false)
    }

    pub(crate) fn output(&mut self, name: &'static str, buffer: Buffer, extent: Extent) -> Result<usize> {
        self.add(name, buffer, extent, true)
    }

    /// The same for one that may be left out. Its address is then 0.
    pub(crate) fn any_input(&mut self, name: &'static str, buffer: Buffer, extent: Extent) -> Result<usize> {
        if buffer.is_given() { self.input(name, buffer, extent) } else { Ok(0) }
    }

    pub(crate) fn any_output(&mut self, name: &'static str, buffer: Buffer, extent: Extent) -> Result<usize> {
        if buffer.is_given() { self.output(name, buffer, extent) } else { Ok(0) }
    }

    fn add(
        &mut self,
        name: &'static str,
        buffer: Buffer,
        (count, size): Extent,
        is_written: bool,
    ) -> Result<usize> {
        let Buffer { start, bytes } = buffer;
        let Some(end) = count.checked_mul(size).and_then(|needed| start.checked_add(needed)) else {
            return self.refuse(format_args!("`{name}` cannot hold {count} elements"));
        };
        match bytes {
            Some(bytes) if bytes != end - start => {
                return self.refuse(format_args!("`{name}` has {} elements; give it {count}", bytes / size));
            }
            _ if count == 0 => {}
            _ if start == 0 => return self.refuse(format_args!("`{name}` is missing")),
            _ if !start.is_multiple_of(size) => {
                return self
                    .refuse(format_args!("`{name}` is not aligned to the {size} bytes of an element"));
            }
            _ => {}
        }
        self.used[self.count] = Used { name, addresses: start..end, is_written };
        self.count += 1;
        Ok(start)
    }

    /// Ends the checks. Only the pairs `in_place`, named in the order that they were added, may be one buffer.
    pub(crate) fn finish(&self, memory: Memory, queue: Queue, in_place: &[[&str; 2]]) -> Result<()> {
        let used = &self.used[..self.count];
        for (one, other) in (0..used.len()).flat_map(|at| used[..at].iter().map(move |one| (one, &used[at])))
        {
            let is_in_place = one.addresses == other.addresses && in_place.contains(&[one.name, other.name]);
            if (one.is_written || other.is_written)
                && overlap(&one.addresses, &other.addresses)
                && !is_in_place
            {
                return self.refuse(format_args!("`{}` and `{}` overlap", one.name, other.name));
            }
        }
        match (memory, queue) {
            (Memory::Host, Queue::Host) => self.comm.check(),
            (Memory::Gpu, Queue::Stream(_)) => self
                .comm
                .check_gpu_buffers(&self.call, used.iter().map(|used| (used.name, used.addresses.clone()))),
            (Memory::Host, _) => self.refuse("it was set up for host memory, and this call is on a stream"),
            _ => self.refuse("it was set up for GPU memory, and this call is on the host"),
        }
    }

    /// What a safe call on a stream must check as well, if it waits for its peers.
    pub(crate) fn check_inputs_are_own(&self) -> Result<()> {
        self.comm.check_inputs_are_own(&self.call, &self.ranges()[..self.count])
    }

    fn ranges(&self) -> [Range<usize>; MAX_BUFFERS] {
        self.used.each_ref().map(|used| used.addresses.clone())
    }

    /// The addresses of all buffers, and then those of the scratch.
    pub(crate) fn addresses(&self, scratch: Range<usize>) -> [Range<usize>; MAX_BUFFERS] {
        let mut all = self.ranges();
        all[self.count] = scratch;
        all
    }
}
