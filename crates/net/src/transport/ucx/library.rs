//! The few functions of `libucp` that a transport needs. Each of its structures opens with a mask of the fields that are
//! set, and no others are read, so these short ones suit every version from 1.10 on.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use tutti_base::env::variable;
use tutti_base::{Error, ErrorKind, Result};

pub(super) type Handle = *mut c_void;
pub(super) type Status = i8;

/// A handle that is used under a lock, or that UCX lets threads share.
#[derive(Clone, Copy)]
pub(super) struct Owned(pub(super) Handle);

// SAFETY: contexts are made for use by several threads, and workers for use by one at a time.
unsafe impl Send for Owned {}

pub(super) const IN_PROGRESS: Status = 1;

#[repr(C)]
pub(super) struct ContextFields {
    pub(super) mask: u64,
    pub(super) features: u64,
    pub(super) unused: [u64; 4],
    pub(super) workers_have_threads: c_int,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct ContextFacts {
    pub(super) mask: u64,
    pub(super) unused: [u64; 2],
    pub(super) memory_types: u64,
}

#[repr(C)]
pub(super) struct WorkerFields {
    pub(super) mask: u64,
    pub(super) thread_mode: c_int,
}

#[repr(C)]
pub(super) struct EndpointFields {
    pub(super) mask: u64,
    pub(super) address: *const u8,
    pub(super) error_mode: c_int,
    pub(super) on_error: extern "C" fn(Handle, Handle, Status),
    pub(super) argument: Handle,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct RequestFields {
    pub(super) mask: u32,
    pub(super) flags: u32,
    pub(super) unused: [u64; 12],
}

impl RequestFields {
    /// Such a receive has a request even if it is complete at once.
    pub(super) fn for_receive() -> Self {
        Self { mask: 1 << 16, ..Self::default() }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        pub(super) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        impl Library {
            unsafe fn bind(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of UCX's headers.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ucs_status_string(Status) -> *const c_char;
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const ContextFields, Handle, *mut Handle) -> Status;
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucp_cleanup(Handle);
    ucp_context_print_info(Handle, *mut libc::FILE);
    ucp_context_query(Handle, *mut ContextFacts) -> Status;
    ucp_worker_create(Handle, *const WorkerFields, *mut Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> Status;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_arm(Handle) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_flush_nbx(Handle, *const RequestFields) -> Handle;
    ucp_ep_create(Handle, *const EndpointFields, *mut Handle) -> Status;
    ucp_ep_flush_nbx(Handle, *const RequestFields) -> Handle;
    ucp_ep_close_nbx(Handle, *const RequestFields) -> Handle;
    ucp_tag_send_nbx(Handle, usize, usize, u64, *const RequestFields) -> Handle;
    ucp_tag_recv_nbx(Handle, usize, usize, u64, u64, *const RequestFields) -> Handle;
    ucp_tag_recv_request_test(Handle, *mut [u64; 2]) -> Status;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_cancel(Handle, Handle);
    ucp_request_free(Handle);
}

impl Library {
    pub(super) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let path = variable::<PathBuf>("TUTTI_UCX")?.unwrap_or_default().join("libucp.so.0");
        // SAFETY: UCX's initialisers only set up its own state, and it stays loaded.
        let loaded =
            keeping_signals(|| unsafe { Self::bind(Box::leak(Box::new(libloading::Library::new(&path)?))) });
        loaded.map_err(|why| {
            let why = std::error::Error::source(&why).map_or(why.to_string(), ToString::to_string);
            Error::new(
                ErrorKind::Unavailable,
                format!("UCX cannot be loaded ({why}); install it, or set TUTTI_UCX to its folder"),
            )
        })
    }

    /// The major and the minor one.
    pub(super) fn version(&self) -> (u32, u32) {
        let [mut major, mut minor, mut patch] = [0; 3];
        // SAFETY: it writes three integers.
        unsafe { (self.ucp_get_version)(&raw mut major, &raw mut minor, &raw mut patch) };
        (major, minor)
    }

    pub(super) fn check(&self, status: Status) -> std::io::Result<()> {
        // SAFETY: it gives a static string for any status.
        let text = || unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy();
        if status < 0 { Err(std::io::Error::other(format!("UCX says `{}`", text()))) } else { Ok(()) }
    }
}

/// UCX installs signal handlers as it loads. Only variables would stop it, and setting those is not safe beside other
/// threads, so the handlers are put back.
fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    let handler = |signal| {
        // SAFETY: it only reads the handler, into plain data.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            action
        }
    };
    let before = (1..32).map(|signal| (signal, handler(signal))).collect::<Vec<_>>();
    let loaded = load();
    for (signal, action) in
        before.iter().filter(|(signal, action)| handler(*signal).sa_sigaction != action.sa_sigaction)
    {
        // SAFETY: it is the handler that the program had.
        unsafe { libc::sigaction(*signal, action, std::ptr::null_mut()) };
    }
    loaded
}
