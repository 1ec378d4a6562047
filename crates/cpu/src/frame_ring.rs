//! The frames from one rank to another, in shared memory: a ring of cells, and a ring of data.
//!
//! A frame takes a cell, which also holds a short body. A longer body lies in the data, with a cell for each fragment, so the reader
//! copies one while the writer copies the next. The writer stores a cell's flag with release after all that it describes. The reader
//! stores its counts with release after it has copied, and the writer loads them only when it lacks room.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use tutti_control::node::NodeGroup;
use tutti_plan::p2p::Frame;

const INLINE: usize = 88;
const FRAGMENT: usize = 8 << 10;
const LINE: usize = 64;

#[repr(C, align(128))]
struct Cell {
    /// The count of cells written, with this one.
    flag: AtomicU32,
    /// The bytes of the body that it brings.
    len: u32,
    frame: Frame,
    inline: [u8; INLINE],
}

/// What has been read. It opens the ring's memory, in the room of a cell.
#[repr(C, align(128))]
struct Counts {
    cells: AtomicU64,
    data: AtomicU64,
}

/// Where a ring lies, and how far one end has come in it.
struct End {
    start: usize,
    /// A power of two.
    cell_capacity: u64,
    data_capacity: usize,
    cells: u64,
    data: u64,
    /// `data` within the ring.
    offset: usize,
    /// The bytes of the present body that have been copied.
    done: usize,
}

impl End {
    fn new(node_group: &NodeGroup, from: usize, to: usize) -> Self {
        let memory = node_group.layout.frames(from, to);
        let cell_capacity = memory.len() / 4 / size_of::<Cell>();
        Self {
            start: node_group.control.at(memory.start).expose_provenance(),
            cell_capacity: cell_capacity as u64,
            data_capacity: memory.len() - (1 + cell_capacity) * size_of::<Cell>(),
            cells: 0,
            data: 0,
            offset: 0,
            done: 0,
        }
    }

    #[inline(always)]
    fn at<T>(&self, cells: u64) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.start + cells as usize * size_of::<Cell>())
    }

    #[inline(always)]
    fn cell(&self) -> *mut Cell {
        self.at(1 + (self.cells & (self.cell_capacity - 1)))
    }

    /// Where the next `len` bytes of a body of so many `bytes` lie. It counts them.
    #[inline(always)]
    fn take_place(&mut self, len: usize, bytes: usize) -> *mut u8 {
        self.done += len;
        if bytes <= INLINE {
            return self.cell().cast::<u8>().wrapping_add(std::mem::offset_of!(Cell, inline));
        }
        let place = self.at::<u8>(1 + self.cell_capacity).wrapping_add(self.offset);
        let taken = len.next_multiple_of(LINE);
        self.data += taken as u64;
        self.offset = if self.offset + taken == self.data_capacity { 0 } else { self.offset + taken };
        place
    }

    /// Counts a cell, and returns whether it has ended a body of so many bytes.
    #[inline(always)]
    fn count_cell(&mut self, bytes: usize) -> bool {
        self.cells += 1;
        let is_whole = self.done == bytes;
        self.done = if is_whole { 0 } else { self.done };
        is_whole
    }
}

pub(crate) struct Writer {
    end: End,
    /// The reader's counts, as last seen.
    cells_read: u64,
    data_read: u64,
}

impl Writer {
    pub(crate) fn new(node_group: &NodeGroup, from: usize, to: usize) -> Self {
        Self { end: End::new(node_group, from, to), cells_read: 0, data_read: 0 }
    }

    pub(crate) fn cells(&self) -> u64 {
        self.end.cells
    }

    #[inline(always)]
    fn has_room(&self, data: usize) -> bool {
        self.end.cells - self.cells_read < self.end.cell_capacity
            && (self.end.data - self.data_read) as usize + data <= self.end.data_capacity
    }

    /// Goes on writing a frame, and returns whether it is whole.
    ///
    /// # Safety
    /// The node group must be alive, and the body lent.
    #[inline]
    pub(crate) unsafe fn write(&mut self, frame: &Frame, body: *const u8, bytes: usize) -> bool {
        loop {
            let End { done, offset, data_capacity, .. } = self.end;
            let len = if bytes <= INLINE {
                bytes
            } else {
                (bytes - done).min(FRAGMENT).min(data_capacity - offset)
            };
            let data = if bytes <= INLINE { 0 } else { len };
            // SAFETY: the counts and the flag are only used as atomics, and the reader is done with whatever there is room in.
            unsafe {
                if !self.has_room(data) {
                    let counts = &*self.end.at::<Counts>(0);
                    (self.cells_read, self.data_read) =
                        (counts.cells.load(Acquire), counts.data.load(Acquire));
                    if !self.has_room(data) {
                        return false;
                    }
                }
                let (cell, place) = (self.end.cell(), self.end.take_place(len, bytes));
                if len > 0 {
                    body.add(done).copy_to_nonoverlapping(place, len);
                }
                ((*cell).len, (*cell).frame) = (len as u32, *frame);
                (*cell).flag.store((self.end.cells + 1) as u32, Release);
            }
            if self.end.count_cell(bytes) {
                return true;
            }
        }
    }
}

pub(crate) struct Reader(End);

impl Reader {
    pub(crate) fn new(node_group: &NodeGroup, from: usize, to: usize) -> Self {
        Self(End::new(node_group, from, to))
    }

    pub(crate) fn cells(&self) -> u64 {
        self.0.cells
    }

    /// The frame of the next cell, if that has come.
    ///
    /// # Safety
    /// The node group must be alive.
    #[inline]
    pub(crate) unsafe fn peek(&self) -> Option<Frame> {
        let cell = self.0.cell();
        // SAFETY: the writer leaves a cell that it has flagged alone until that is counted.
        unsafe { ((*cell).flag.load(Acquire) == (self.0.cells + 1) as u32).then(|| (*cell).frame) }
    }

    /// Goes on taking that frame's cells, and returns whether its body is whole.
    ///
    /// # Safety
    /// The node group must be alive, and `into` lent for the body's `bytes`.
    #[inline]
    pub(crate) unsafe fn read_body(&mut self, into: *mut u8, bytes: usize) -> bool {
        // SAFETY: as in `peek`. No more is copied than the body has left.
        unsafe {
            while self.peek().is_some() {
                let end = &mut self.0;
                let (done, len) = (end.done, ((*end.cell()).len as usize).min(bytes - end.done));
                if len > 0 {
                    end.take_place(len, bytes).copy_to_nonoverlapping(into.add(done), len);
                }
                let is_whole = end.count_cell(bytes);
                let counts = &*end.at::<Counts>(0);
                counts.data.store(end.data, Release);
                counts.cells.store(end.cells, Release);
                if is_whole {
                    return true;
                }
            }
        }
        false
    }
}
