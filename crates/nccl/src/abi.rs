//! NCCL's types and numbers, read into Tutti's.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use tutti::{Arch, DType, Op, UniqueId};
use tutti_ffi::{Failure, Outcome, natural, needed};

/// The version of NCCL whose interface this is.
pub(crate) const VERSION: [c_int; 3] = [2, 32, 7];
const MAGIC: u32 = 0xcafe_beef;
/// A field of a config that has not been set.
const UNDEFINED: c_int = c_int::MIN;

/// `ncclComm_t` or `ncclWindow_t`: a number that is never used twice, or 0.
pub type Handle = usize;
pub(crate) type Stream = *mut c_void;
pub(crate) type Input = *const c_void;
pub(crate) type Output = *mut c_void;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

impl Id {
    pub(crate) fn read(self) -> Outcome<UniqueId> {
        UniqueId::from_bytes(self.0).map_err(|_| {
            Failure::argument(
                "the unique id is not from this library's ncclGetUniqueId; all ranks must load Tutti",
            )
        })
    }
}

pub(crate) fn dtype(number: c_int) -> Outcome<DType> {
    use DType::*;
    // RCCL means each GPU's own encodings of fp8.
    static HAS_FNUZ: LazyLock<bool> =
        LazyLock::new(|| tutti::gpus().is_ok_and(|gpus| gpus.iter().any(|gpu| gpu.arch == Arch::Gfx(0x942))));
    let fp8 = |index| if *HAS_FNUZ { [F8E4M3Fnuz, F8E5M2Fnuz] } else { [F8E4M3, F8E5M2] }[index];
    let others = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16];
    matches!(number, 10 | 11)
        .then(|| fp8(number as usize - 10))
        .or(others.get(number as usize).copied())
        .ok_or_else(|| Failure::argument(format_args!("{number} is not a data type")))
}

pub(crate) const OPS: [Op; 5] = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];

/// The `len` items at `start`.
///
/// # Safety
/// `start` must be null, or point at as many for all of `'a`.
pub(crate) unsafe fn list<'a, T>(start: *const T, len: usize, name: &str) -> Outcome<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    needed(std::ptr::NonNull::new(start.cast_mut()), name)?;
    // SAFETY: it is not null, and the program's list has `len` entries.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// The same for ranks or devices.
///
/// # Safety
/// As for [`list`].
pub(crate) unsafe fn numbers(start: *const c_int, len: usize, name: &str) -> Outcome<Vec<usize>> {
    // SAFETY: the program's list has `len` entries.
    unsafe { list(start, len, name) }?.iter().map(|number| natural(*number, name)).collect()
}

/// What opens each of NCCL's structs that grow from version to version.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    pub(crate) size: usize,
    magic: u32,
    version: u32,
}

impl Header {
    pub(crate) fn check(self, name: &str) -> Outcome {
        if !(self.magic == MAGIC && self.size >= size_of::<Self>()) {
            return Err(Failure::argument(format_args!(
                "`{name}` was not set up with its initialiser from nccl.h"
            )));
        }
        Ok(())
    }
}

/// Reads the start of a caller's struct, which may be shorter or longer, over `defaults`.
///
/// # Safety
/// `start` must be null or point at such a struct, and any bytes must be a `T`, which opens with a [`Header`].
pub(crate) unsafe fn versioned<T>(start: *const T, mut defaults: T) -> Outcome<T> {
    // SAFETY: the caller's struct has a header, and as many bytes as that says.
    unsafe {
        if let Some(header) = start.cast::<Header>().as_ref() {
            header.check("config")?;
            (&raw mut defaults).cast::<u8>().copy_from(start.cast(), header.size.min(size_of::<T>()));
        }
    }
    Ok(defaults)
}

/// The start of `ncclConfig_t`. Its later fields tune what Tutti does not have.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    header: Header,
    pub blocking: c_int,
    _cluster_size: c_int,
    min_blocks: c_int,
    pub max_blocks: c_int,
}

impl Default for Config {
    fn default() -> Self {
        let header = Header { size: size_of::<Self>(), magic: MAGIC, version: u32::MAX };
        Self {
            header,
            blocking: UNDEFINED,
            _cluster_size: UNDEFINED,
            min_blocks: UNDEFINED,
            max_blocks: UNDEFINED,
        }
    }
}

impl Config {
    /// Whether calls are to block, and the most blocks, where the config says.
    ///
    /// # Safety
    /// `start` must be null, or an `ncclConfig_t` of any version.
    pub(crate) unsafe fn read(start: *const Self) -> Outcome<(Option<bool>, Option<usize>)> {
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        let Self { header, blocking, min_blocks, max_blocks, .. } =
            unsafe { versioned(start, Self::default()) }?;
        // An older struct has padding where a later one has a field.
        let since = |version, value| (header.version >= version && value != UNDEFINED).then_some(value);
        let blocking = since(21400, blocking);
        let least = since(21700, min_blocks);
        let most = since(21700, max_blocks);
        if blocking.is_some_and(|blocking| blocking != 0 && blocking != 1) {
            return Err(Failure::argument("the config's `blocking` must be 0 or 1"));
        }
        if !(1..=most.unwrap_or(c_int::MAX)).contains(&least.unwrap_or(1)) {
            return Err(Failure::argument("the config must have 0 < minCTAs <= maxCTAs"));
        }
        Ok((blocking.map(|blocking| blocking == 1), most.map(|most| most as usize)))
    }
}

/// `ncclCollConfig_t`. All but the event are hints.
#[derive(Default)]
#[repr(C)]
pub struct CallConfig {
    _header: Header,
    _hints: [u64; 6],
    pub(crate) launch_event: usize,
}

/// `ncclEncryptionConfig_t`.
#[derive(Default)]
#[repr(C)]
pub struct Encryption {
    _header: Header,
    pub(crate) mode: c_int,
}

/// `ncclTeam_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Team {
    pub(crate) size: c_int,
    pub(crate) rank: c_int,
    pub(crate) stride: c_int,
}
