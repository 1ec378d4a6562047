//! The host's end of the queue through which a heap's kernels reach other hosts: see `heap/remote.cuh`, which has the layout.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytemuck::Contiguous;
use tutti_base::op::{AtomicKind, DevicePtr, Kind, PACKED, RemoteRma, RmaOp, Strided};
use tutti_base::os::memory::Mapping;
use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_control::node::Control;
use tutti_hal::Device;

use crate::abi::RemoteCall;
use crate::process_registry::HostRegistration;

const SLOTS: u64 = 256;
const HEAD_BYTES: usize = 128;
const DATA_BYTES: usize = 32 << 10;
const DATA_AT: usize = 64 << 10;
/// Offsets in a slot's head.
const TURN_AT: usize = 0;
const READY_AT: usize = 8;
const CALL_AT: usize = 16;
/// How long it polls after a call, and its longest sleep after that. Nothing wakes it.
const POLLING: Duration = Duration::from_millis(20);
const DOZE: Duration = Duration::from_millis(1);

pub struct RemoteQueue {
    pin: HostRegistration,
    mapping: Arc<Mapping>,
    control: Arc<Control>,
    is_closed: AtomicBool,
}

impl RemoteQueue {
    pub(super) fn new(device: &'static Device, control: Arc<Control>) -> Result<Self> {
        let (pin, mapping) = HostRegistration::fresh(device, Self::data_at(SLOTS - 1) + DATA_BYTES)?;
        Ok(Self { pin, mapping, control, is_closed: AtomicBool::new(false) })
    }

    pub(super) fn start(&self) -> DevicePtr {
        self.pin.start
    }

    fn head_at(ticket: u64) -> usize {
        (1 + ticket % SLOTS) as usize * HEAD_BYTES
    }

    fn data_at(ticket: u64) -> usize {
        DATA_AT + (ticket % SLOTS) as usize * DATA_BYTES
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the words before the data are aligned, and only ever used whole.
        unsafe { AtomicU64::from_ptr(self.mapping.start().add(at).cast()) }
    }

    /// The call with this ticket, once it is whole.
    fn call(&self, ticket: u64) -> Option<RemoteCall> {
        let head = Self::head_at(ticket);
        let word = |index: usize| self.word(head + CALL_AT + 8 * index).load(Relaxed);
        let is_ready = self.word(head + READY_AT).load(Acquire) == ticket + 1;
        is_ready.then(|| bytemuck::cast::<[u64; 8], _>(std::array::from_fn(word)))
    }

    /// The start of a call's data, and its size.
    fn data(&self, ticket: u64, call: &RemoteCall) -> Result<(*mut u8, usize)> {
        let bytes = call.count.checked_mul(call.element_bytes as usize).filter(|bytes| *bytes <= DATA_BYTES);
        let bytes = bytes.ok_or_else(|| Error::usage("a kernel has overwritten the queue to other hosts"))?;
        Ok((self.mapping.start().wrapping_add(Self::data_at(ticket)), bytes))
    }

    /// Has `send` complete each call in turn, until that fails, the communicator does, or the queue is closed. It returns an atomic's
    /// old value, and the host memory that it is given is valid until then. `heap` is the heap's name.
    pub fn serve(&self, heap: u64, mut send: impl FnMut(&RemoteRma) -> Result<u64>) -> Result<()> {
        let (mut next, mut buffer) = (0, Vec::new());
        let mut backoff = Backoff::without_polling().pausing_at_most(DOZE);
        while !self.is_closed.load(Relaxed) {
            self.control.check()?;
            let Some(mut call) = self.call(next) else {
                backoff.pause();
                continue;
            };
            let (mut data, _) = self.data(next, &call)?;
            if call.kind == RemoteCall::PUT {
                next = self.take_puts(next, &mut call, &mut buffer)?;
                data = buffer.as_mut_ptr();
            } else {
                next += 1;
            }
            let old = send(&request(heap, &call, data.expose_provenance()))?;
            if call.kind >= 0 {
                // SAFETY: the slot is the host's until the call is counted below, and has room for any word.
                unsafe { data.copy_from_nonoverlapping(old.to_le_bytes().as_ptr(), size_of::<u64>()) };
            }
            self.word(0).store(next, Release);
            backoff = Backoff::polling_for(POLLING).pausing_at_most(DOZE);
        }
        Ok(())
    }

    /// Moves the data of a put into `buffer`, with that of those which continue it, and frees their slots. Returns the next ticket.
    fn take_puts(&self, mut ticket: u64, whole: &mut RemoteCall, buffer: &mut Vec<u8>) -> Result<u64> {
        buffer.clear();
        let mut put = *whole;
        loop {
            let (data, bytes) = self.data(ticket, &put)?;
            // SAFETY: the slot is the host's until its turn is passed on below.
            buffer.extend_from_slice(unsafe { std::slice::from_raw_parts(data, bytes) });
            self.word(Self::head_at(ticket) + TURN_AT).store(ticket / SLOTS + 1, Release);
            ticket += 1;
            let is_plain =
                |call: &RemoteCall| (call.kind, call.stride, call.element_bytes) == (RemoteCall::PUT, 1, 1);
            let continues = |next: &RemoteCall| {
                is_plain(whole)
                    && is_plain(next)
                    && (next.pe, next.part, next.offset)
                        == (whole.pe, whole.part, whole.offset + buffer.len())
            };
            let Some(next) =
                self.call(ticket).filter(|next| continues(next) && buffer.len() + DATA_BYTES <= PACKED)
            else {
                return Ok(ticket);
            };
            put = next;
            whole.count += put.count;
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }
}

/// `data` is this side of a copy.
fn request(heap: u64, call: &RemoteCall, data: usize) -> RemoteRma {
    let theirs = Strided { first: call.offset, stride: call.stride };
    let put = RmaOp::copy(theirs, Strided::contiguous(data), call.count, call.element_bytes as usize);
    let (rma_op, writes) = match AtomicKind::from_integer(call.kind as i32) {
        Some(atomic) => {
            let RemoteCall { operand, expected, .. } = *call;
            (RmaOp { kind: Kind::Atomic, atomic, operand, expected, ..put }, atomic != AtomicKind::Fetch)
        }
        None => (put.turned(call.kind == RemoteCall::GET), call.kind != RemoteCall::GET),
    };
    RemoteRma { heap: if call.part == 0 { heap } else { call.part }, pe: call.pe as usize, rma_op, writes }
}
