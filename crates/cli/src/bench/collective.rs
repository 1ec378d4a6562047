//! All that the benchmark knows about each collective.

use std::ffi::c_void;

use anyhow::Result;
use tutti::raw::Call;
use tutti::{DType, Op};
use tutti_check::memory::Buffers;

use super::nccl::{self, Nccl};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Collective {
    #[value(aliases = ["all_reduce", "allreduce"])]
    AllReduce,
}

impl Collective {
    /// Its name in results, as in nccl-tests.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as in nccl-tests.
    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        match self {
            Self::AllReduce => 2.0 * (ranks - 1) as f64 / ranks as f64,
        }
    }
}

/// One call to measure: a row of the results.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) collective: Collective,
    pub(super) dtype: DType,
    pub(super) op: Op,
    pub(super) count: usize,
}

impl Case {
    pub(super) fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The tile that the output repeats, given the tile that each rank's input repeats.
    pub(super) fn expected(&self, inputs: &[&[u8]]) -> Vec<u8> {
        match self.collective {
            Collective::AllReduce => tutti_reference::reduce(self.dtype, self.op, inputs),
        }
    }

    pub(super) fn tutti_call(&self, buffers: Buffers) -> Call {
        let (input, output) = (buffers.input.address(), buffers.output.address());
        match self.collective {
            Collective::AllReduce => Call::all_reduce(input, output, self.count, self.dtype, self.op),
        }
    }

    /// # Safety
    /// The buffers must hold this case, on the GPU of `member` and `stream`.
    pub(super) unsafe fn nccl_call(
        &self,
        nccl: &Nccl,
        member: &nccl::Member,
        stream: *mut c_void,
    ) -> Result<()> {
        let (input, output) = (member.buffers.input.address(), member.buffers.output.address());
        let (dtype, op) = nccl::codes(self)?;
        nccl.check(match self.collective {
            // SAFETY: the caller vouches for the buffers and the stream.
            Collective::AllReduce => unsafe {
                (nccl.all_reduce)(input, output, self.count, dtype, op, member.comm, stream)
            },
        })
    }
}
