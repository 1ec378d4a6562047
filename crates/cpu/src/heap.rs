//! One-sided calls and waits on a heap in host memory.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use tutti_base::Result;
use tutti_base::error::CallName;
use tutti_base::op::{AtomicKind, Kind, RmaOp};
use tutti_base::os::futex;
use tutti_base::wait::{Backoff, POLLING};
use tutti_control::node::{NodeGroup, WaitSite};

use crate::p2p::Stall;
use crate::rounds::P2pFutex;
use crate::wait::{Progress, Waiter};

/// Makes a copy or an atomic, wakes the PE whose memory it has `written`, and returns an atomic's old value.
///
/// # Safety
/// The RMA operation's addresses must be valid, and a word's aligned.
#[inline]
pub unsafe fn run(node_group: &NodeGroup, rma_op: &RmaOp, written: Option<usize>) -> u64 {
    macro_rules! atomic {
        ($atomic:ty) => {{
            let word = <$atomic>::from_ptr(with_exposed_provenance_mut(rma_op.to.first));
            let (operand, expected) = (rma_op.operand as _, rma_op.expected as _);
            match rma_op.atomic {
                AtomicKind::Fetch => word.load(SeqCst),
                AtomicKind::Set => word.swap(operand, SeqCst),
                AtomicKind::Add => word.fetch_add(operand, SeqCst),
                AtomicKind::And => word.fetch_and(operand, SeqCst),
                AtomicKind::Or => word.fetch_or(operand, SeqCst),
                AtomicKind::Xor => word.fetch_xor(operand, SeqCst),
                AtomicKind::CompareSwap => {
                    word.compare_exchange(expected, operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
                }
            }
        }};
    }
    // SAFETY: the addresses are valid and a word aligned, and other PEs use a word only through atomics.
    let old = unsafe {
        match (rma_op.kind, rma_op.element_bytes) {
            (Kind::Copy, _) => {
                rma_op.copy_on_host();
                0
            }
            (_, 4) => atomic!(AtomicU32).into(),
            _ => atomic!(AtomicU64),
        }
    };
    if let Some(pe) = written {
        P2pFutex::ring([P2pFutex(&node_group.control.statuses()[pe].p2p_futex.0)].into_iter(), futex::wake);
    }
    old
}

/// The looks of a wait for anybody to make `is_ready` true. Its stall names this rank itself, by which the monitor knows that.
///
/// A spin counts its looks, but these are the caller's own, and one at GPU memory can take a whole time slice. Until the spin is
/// over nobody knows that the rank waits, so it gets no more once it has had its time.
fn looks(me: usize, mut is_ready: impl FnMut() -> Result<bool>) -> impl FnMut(bool) -> Result<Progress> {
    let mut is_first = true;
    let mut clock = Backoff::default();
    move |is_last_look| {
        let looks = std::mem::take(&mut is_first) || is_last_look || clock.waited() < 2 * POLLING;
        if looks && is_ready()? {
            return Ok(Progress::Done);
        }
        Ok(Progress::Stalled(Stall { peer: me, name: CallName::OF_HEAP, round: 0 }, false))
    }
}

/// Waits for anybody to make `is_ready` true, under the monitor's watch.
pub fn wait(waiter: Waiter<'_>, mut is_ready: impl FnMut() -> Result<bool>) -> Result<()> {
    let is_ready = || Ok(is_ready()? || waiter.node_group.control.check().map(|()| false)?);
    waiter.wait_posted(WaitSite::Connection, looks(waiter.me, is_ready))
}
