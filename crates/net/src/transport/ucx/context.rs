//! A process's UCX, and which transports that has.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use tutti_base::error::Doing;
use tutti_base::os::process::{self, PerProcess};
use tutti_base::settings::Network;
use tutti_base::sync::lock;
use tutti_base::{Error, ErrorKind, Result};

use super::library::{ContextFacts, ContextFields, Handle, Library, Owned};

/// It is never closed.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(super) ucx: &'static Library,
    pub(super) handle: Owned,
    /// If so, it has no TCP, which would open a port that needs no secret.
    pub(crate) has_rdma: bool,
}

impl Context {
    /// This process's for an interface, and for one RDMA `card` or all. One without RDMA is slower than plain sockets, so it must be `asked` for.
    pub(crate) fn get(interface: &str, asked: Option<Network>, card: Option<&str>) -> Result<Self> {
        static CONTEXTS: PerProcess<Mutex<HashMap<String, Result<Context>>>> = PerProcess::empty();
        let ucx = Library::get()?;
        let contexts = CONTEXTS.get(process::identity()?);
        let choose = || Self::choose(ucx, interface, card).doing("start UCX");
        match lock(contexts).entry(format!("{interface} {card:?}")).or_insert_with(choose).clone()? {
            context if context.has_rdma || asked == Some(Network::Ucx) => Ok(context),
            _ => Err(Error::new(ErrorKind::Unavailable, "UCX has no RDMA device")),
        }
    }

    /// Only a worker opens ports, so it does no harm to make a context just to see what it finds.
    fn choose(ucx: &'static Library, interface: &str, card: Option<&str>) -> io::Result<Self> {
        // Ranks that share memory do so without UCX.
        let trial = open(ucx, &[("TLS", "^sm,self")])?;
        // SAFETY: it is live until it is closed here, and has no worker.
        let description = unsafe {
            let description = describe(ucx, trial);
            (ucx.ucp_cleanup)(trial);
            description?
        };
        let has_rdma = lists_rdma(&description);
        // It warns of a transport that is ruled out and does not exist.
        let local = if description.contains(" cuda_ipc/") { "^sm,self,cuda_ipc" } else { "^sm,self" };
        let local_and_tcp = format!("{local},tcp");
        // Among RDMA devices it chooses better than an interface's name could.
        let [nonblocking_connect, events_at_once, sent, received] =
            ["CONN_NB", "MAX_POLL", "TX_SEG_SIZE", "RX_SEG_SIZE"].map(|name| tcp_setting(ucx, name));
        // Without the last two, a peer's death can abort this process: while a connect blocks, or when one event closes the
        // connection that the next is for.
        let settings: &[_] = if has_rdma {
            &[("TLS", &local_and_tcp[..]), ("NET_DEVICES", card.unwrap_or("all"))]
        } else {
            &[
                ("TLS", local),
                ("NET_DEVICES", interface),
                (&sent, "256k"),
                (&received, "256k"),
                (&nonblocking_connect, "y"),
                (&events_at_once, "1"),
            ]
        };
        Ok(Self { ucx, handle: Owned(open(ucx, settings)?), has_rdma })
    }

    /// Fails unless this UCX was built for GPU memory, and knows the kind that Tutti allocates.
    pub(crate) fn check_takes_gpu_memory(self) -> Result<()> {
        const CUDA: u64 = 1 << 1;
        let mut facts = ContextFacts { mask: 1 << 2, ..ContextFacts::default() };
        // SAFETY: it writes only the field that the mask names.
        unsafe { (self.ucx.ucp_context_query)(self.handle.0, &raw mut facts) };
        match self.ucx.version() {
            _ if facts.memory_types & CUDA == 0 => Err(Error::unavailable("this UCX was built without CUDA")),
            (major, minor) if (major, minor) < (1, 19) => {
                Err(Error::unavailable(format!("UCX {major}.{minor} is older than 1.19")))
            }
            _ => Ok(()),
        }
    }
}

/// What this version calls a setting of its TCP transport.
fn tcp_setting(ucx: &Library, name: &str) -> String {
    if ucx.version() < (1, 17) { name.to_owned() } else { format!("TCP_{name}") }
}

/// UCX's own variables win over these `defaults`.
fn open(ucx: &Library, defaults: &[(&str, &str)]) -> io::Result<Handle> {
    const TAGS_AND_WAKE_UPS: u64 = 1 | 1 << 4;
    let fields = ContextFields {
        mask: 1 | 1 << 5,
        features: TAGS_AND_WAKE_UPS,
        unused: [0; 4],
        workers_have_threads: 1,
    };
    let (mut config, mut context) = (null_mut(), null_mut());
    // SAFETY: the arguments are as UCX's header asks, and the configuration is released after its last use.
    unsafe {
        ucx.check((ucx.ucp_config_read)(null(), null(), &raw mut config))?;
        for (name, value) in
            defaults.iter().filter(|(name, _)| std::env::var_os(format!("UCX_{name}")).is_none())
        {
            (ucx.ucp_config_modify)(config, CString::new(*name)?.as_ptr(), CString::new(*value)?.as_ptr());
        }
        let status = (ucx.ucp_init_version)(1, 10, &fields, config, &raw mut context);
        (ucx.ucp_config_release)(config);
        ucx.check(status).map(|()| context)
    }
}

/// What UCX prints of a context. It has no other way to list its transports.
///
/// # Safety
/// The context must be live.
unsafe fn describe(ucx: &Library, context: Handle) -> io::Result<String> {
    let (mut text, mut len) = (null_mut(), 0);
    // SAFETY: closing the stream leaves a string, which is freed after it has been copied.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if stream.is_null() {
            return Err(io::Error::last_os_error());
        }
        (ucx.ucp_context_print_info)(context, stream);
        if libc::fclose(stream) != 0 {
            return Err(io::Error::last_os_error());
        }
        let description = CStr::from_ptr(text).to_string_lossy().into_owned();
        libc::free(text.cast());
        Ok(description)
    }
}

/// Each resource has a line that ends in `transport/device`.
fn lists_rdma(description: &str) -> bool {
    let resources = description.lines().filter(|line| line.contains(" resource "));
    let mut transports = resources.filter_map(|line| line.split_whitespace().last());
    transports.any(|transport| {
        ["rc_", "dc_", "ud_", "srd/", "ugni_"].iter().any(|start| transport.starts_with(start))
    })
}

#[cfg(test)]
mod tests {
    use super::lists_rdma;

    #[test]
    fn only_a_transport_between_hosts_other_than_tcp_is_rdma() {
        let context = |resources: &[&str]| {
            let lines = resources
                .iter()
                .map(|resource| format!("#      resource 0  :  md 0  dev 0  flags -- {resource}\n"));
            "#     component 3  :  ib\n#            md 0  :  component 3  mlx5_0 \n".to_owned()
                + &lines.collect::<String>()
        };
        assert!(!lists_rdma(&context(&[
            "tcp/ib0",
            "tcp/rc_0",
            "cuda_copy/cuda",
            "cuda_ipc/cuda",
            "gdr_copy/cuda",
            "cma/memory"
        ])));
        for device in ["rc_verbs/mlx5_0:1", "dc_mlx5/mlx5_0:1", "srd/rdmap0:1"] {
            assert!(lists_rdma(&context(&["tcp/eth0", device])), "{device}");
        }
    }
}
