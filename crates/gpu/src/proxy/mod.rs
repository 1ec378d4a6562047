//! GPU calls across hosts.
//!
//! Each call is one kernel on its stream, the `proxy_kernel`. When that starts, the rank's `proxy` thread makes the call as it
//! would one on host memory, except that it hands every copy and reduction to the proxy kernel. `launch` starts these kernels.
//! Sends and receives within a host need neither.

mod gpu_direct;
mod launch;
mod proxy_kernel;
mod queue;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, Thread};

pub use gpu_direct::LoopBack;
pub(crate) use proxy_kernel::ProxyKernel;
pub use queue::{ProxyOp, ProxyQueue};
use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::op::BufferSizes;
use tutti_base::settings::USUAL_TIMEOUT;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_hal::{Function, Vendor};

use crate::GpuRank;
use crate::compile::{self, Kernel, Variant};
use queue::ProxyState;

pub(super) struct Proxy {
    pub(super) proxy_kernel: Arc<ProxyKernel>,
    kernel: Function,
    most_blocks: usize,
    proxy_state: Arc<ProxyState>,
    proxy: Thread,
    ending: Mutex<Option<JoinHandle<()>>>,
}

impl GpuRank {
    /// Runs `serve` on a thread of its own. With a `loop_back`, it first tries whether the network card can use GPU memory.
    pub fn start_proxy(
        &self,
        buffer_sizes: BufferSizes,
        loop_back: Option<LoopBack<'_>>,
        serve: impl FnOnce(ProxyQueue) + Send + 'static,
    ) -> Result<()> {
        let device = self.device;
        let loop_back = loop_back.filter(|_| device.vendor() == Vendor::Nvidia);
        let direct = loop_back.and_then(|loop_back| gpu_direct::prove(self, buffer_sizes.bounces, loop_back));
        let proxy_kernel = Arc::new(ProxyKernel::new(self, buffer_sizes, direct)?);
        let kernel = compile::load(device, &[(Kernel::Proxy, Variant::Plain)], compile::Fit::ANY)?[0];
        let proxy_state = Arc::<ProxyState>::default();
        let queue = ProxyQueue { proxy_kernel: proxy_kernel.clone(), proxy_state: proxy_state.clone() };
        let serve = move || {
            // UCX finds GPU memory through the thread's context.
            let _current = device.enter_beside_captures();
            serve(queue);
        };
        let thread = std::thread::Builder::new().name("tutti-proxy".to_owned()).spawn(serve);
        let thread = thread.doing("start the proxy's thread")?;
        let proxy = thread.thread().clone();
        let most_blocks = proxy_kernel::MOST_BLOCKS.min(self.shared.tuning.channels as usize);
        let _ = self.proxy.set(Proxy {
            proxy_kernel,
            kernel,
            most_blocks,
            proxy_state,
            proxy,
            ending: Some(thread).into(),
        });
        Ok(())
    }
}

impl Proxy {
    /// Whether a call is under way, a graph's too.
    pub(super) fn is_busy(&self) -> bool {
        self.proxy_state.is_busy.load(Relaxed)
    }

    /// Lets a call that is under way end. The kernels of later ones end at once.
    pub(super) fn close(&self) {
        self.proxy_state.is_closed.store(true, Relaxed);
        self.proxy.unpark();
        let timeout = self.proxy_kernel.status().timeout().min(USUAL_TIMEOUT);
        if !Backoff::default().until(timeout, || !self.is_busy()) {
            self.proxy_kernel.control().abort(self.proxy_kernel.rank);
        }
        lock(&self.ending).take().map(JoinHandle::join);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.close();
    }
}
