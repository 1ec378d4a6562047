//! Launching a user's kernel whose blocks wait for other PEs', so that all must be resident at once.

use std::ffi::c_void;

use tutti_base::{Error, Result};
use tutti_hal::{Capture, KernelLaunch, Stream};

use super::HeapMemory;

/// A PE's share of the blocks that it could run alone. Under MPS that may already be only `percentage` of its GPU.
fn share(blocks: u64, sharers: u64, percentage: Option<f64>) -> u64 {
    let percentage = percentage.filter(|percentage| (1.0..=100.0).contains(percentage)).unwrap_or(100.0);
    (blocks as f64 / (sharers as f64 * percentage / 100.0).max(1.0)) as u64
}

impl HeapMemory {
    /// The PEs whose kernels run beside each other on this GPU. Without MPS, processes take turns.
    fn sharers(&self) -> u64 {
        let rank = &self.rank;
        if rank.device.under_mps {
            rank.shared.topology.sharers(rank.rank).count() as u64
        } else {
            rank.colocated().ranks.len() as u64
        }
    }

    /// # Safety
    /// As for `Heap::resident_blocks`.
    pub unsafe fn resident_blocks(
        &self,
        function: *mut c_void,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<u64> {
        let device = self.rank.device;
        if function.is_null() || !(1..=1024).contains(&threads) {
            return Err(Error::argument(format!(
                "the kernel at {function:?} cannot run in blocks of {threads} threads"
            )));
        }
        let limit =
            std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok().and_then(|text| text.parse().ok());
        let is_limited = device.under_mps && self.rank.colocated().ranks.len() == 1;
        // SAFETY: the function is loaded.
        let blocks = unsafe { device.occupancy(function, threads, shared_bytes) }?;
        Ok(share(blocks, self.sharers(), if is_limited { limit } else { None }))
    }

    /// # Safety
    /// As for `Heap::launch`.
    pub unsafe fn launch(&self, launch: &KernelLaunch, stream: Stream) -> Result<()> {
        let product = |sizes: [u32; 3]| sizes.into_iter().fold(1u32, u32::saturating_mul);
        // SAFETY: the function is loaded.
        let most =
            unsafe { self.resident_blocks(launch.function, product(launch.block), launch.shared_bytes) }?;
        let grid = if launch.grid == [0; 3] { [most.max(2) as u32 - 1, 1, 1] } else { launch.grid };
        if !(1..=most).contains(&product(grid).into()) {
            return Err(Error::argument(format!(
                "a grid of {grid:?} cannot be resident: with {} PEs on this GPU, each may have 1 to {most} such blocks",
                self.sharers()
            )));
        }
        let mut launch = *launch;
        launch.grid = grid;
        let _current = self.rank.device.enter()?;
        let is_eager = || Capture::of(self.rank.device, stream).map(|capture| capture.is_none());
        if tutti_hal::launches_block() && self.rank.colocated().ranks.len() > 1 && is_eager()? {
            return Err(tutti_hal::launches_would_block("the kernels of PEs that are threads"));
        }
        // The driver does not promise to run two cooperative kernels of one process side by side.
        let is_cooperative = self.rank.colocated().ranks.len() == 1;
        // SAFETY: the arguments are the caller's, and only a grid of zeros has been changed.
        unsafe { tutti_hal::launch_foreign(self.rank.device, &launch, stream, is_cooperative) }
    }
}

#[cfg(test)]
#[test]
fn a_share_that_mps_has_made_is_not_divided_again() {
    let cases = [
        (1, None, 528),
        (4, None, 132),
        (4, Some(25.0), 528),
        (4, Some(50.0), 264),
        (4, Some(10.0), 528),
        (2, Some(-3.0), 264),
    ];
    for (sharers, percentage, blocks) in cases {
        assert_eq!(share(528, sharers, percentage), blocks);
    }
}
