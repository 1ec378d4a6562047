//! Kernels that are built on the device library, and run among a communicator's calls.

use std::ffi::c_void;
use std::fmt::Display;
use std::ops::Range;

use tutti_base::{Error, Result};
use tutti_gpu::{CustomLaunch, KernelLimits};
use tutti_hal::{Function, Stream};

use super::call::Call;
use crate::Communicator;

/// A kernel that is ordered and captured as a communicator's calls are, and that can fail it. `tutti-ccl-serving` is built on this.
///
/// Its source has all of `prims/` in the device library, and defines these in the namespace `custom`:
///
/// ```cpp
/// struct Arguments;
/// template <class Caller>
/// __device__ void run(Caller caller, const Arguments& arguments, unsigned block, unsigned blocks);
/// // Runs in its place if the kernel is no collective, and the communicator has failed.
/// __device__ void run_after_failure(const Arguments& arguments, unsigned block, unsigned blocks);
/// // How many blocks a multiprocessor should hold. That limits their registers.
/// constexpr unsigned RESIDENT_BLOCKS = 1;
/// ```
///
/// A block has `THREADS` threads, and `caller` is for `wait_until`, `give_up` and `report_error`. Its `comm` has the `reach` that
/// fences need, and the `head` of each rank's scratch, which tells whether the communicator has failed.
#[derive(Clone, Copy)]
pub struct CustomKernel(Function);

/// One launch of a [`CustomKernel`].
#[derive(Clone, Copy)]
pub struct CustomCall<'a> {
    /// How many blocks run.
    pub blocks: u32,
    /// The kernel's `Arguments`.
    pub arguments: *const c_void,
    /// The memory that it uses. A graph keeps whatever of that is from [`Communicator::allocate`].
    pub buffers: &'a [Range<usize>],
    /// The collective that it makes, which ranks compare as they do any other. Each block may then wait for the same block of its
    /// peers. Without one it waits for nobody.
    pub collective: Option<Call<'a>>,
    /// Whether each block of a collective may wait for any block of any rank. Where a shared GPU lacks room for all at once,
    /// fewer run.
    pub is_cooperative: bool,
}

impl Communicator {
    /// What this rank's custom kernels can do.
    pub fn kernel_limits(&self) -> Result<KernelLimits> {
        Ok(self.gpu()?.kernel_limits())
    }

    /// Compiles a kernel and loads it for good, as [`load_kernel`](crate::raw::load_kernel) does.
    pub fn load_custom_kernel(&self, source: &str) -> Result<CustomKernel> {
        self.gpu()?.load_custom(source).map(CustomKernel)
    }

    /// Refuses a `call` if one of its named buffers is not memory of this rank's GPU.
    pub fn check_gpu_buffers<'a>(
        &self,
        call: &dyn Display,
        buffers: impl Iterator<Item = (&'a str, Range<usize>)>,
    ) -> Result<()> {
        self.gpu()?.check_buffers(call, buffers)
    }

    /// Refuses the collective `call` that comes next, if a rank that shares this GPU and process has one of its inputs too. Safe calls need
    /// this, since each waits for the last that used its buffers.
    pub fn check_inputs_are_own(&self, call: &dyn Display, inputs: &[Range<usize>]) -> Result<()> {
        self.gpu()?.check_inputs_are_own(call, inputs)
    }

    /// Launches a kernel behind this rank's earlier calls. Unless it `may_capture`, it is refused on a capturing stream.
    ///
    /// # Safety
    /// The kernel must be of this communicator, and the arguments must be its own. The rest is as for [`Self::submit`].
    pub unsafe fn launch_custom_kernel(
        &self,
        kernel: CustomKernel,
        call: &CustomCall<'_>,
        stream: *mut c_void,
        may_capture: bool,
    ) -> Result<()> {
        let CustomCall { blocks, arguments, buffers, collective, is_cooperative } = *call;
        let collective = collective.map(|collective| collective.call);
        let _turn = self.take_turn(true)?;
        let launch =
            CustomLaunch { function: kernel.0, blocks, arguments, buffers, collective, is_cooperative };
        // SAFETY: passed on.
        unsafe { self.gpu()?.launch_custom(&launch, Stream::from_raw(stream), may_capture) }
    }

    /// Fails the communicator on all ranks, with an error that blames this one. `what` follows its name there.
    #[cold]
    pub fn fail(&self, what: impl Display) -> Error {
        if let Err(earlier) = self.check() {
            return earlier;
        }
        let error = self.node_group().control.fail(tutti_control::node::mistake(self.rank(), what), 0);
        self.net().into_iter().for_each(tutti_control::cluster::Net::spread_failure);
        error
    }
}
