//! Finding NVRTC, and compiling with it or with hipRTC.

use std::env;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;
use tutti_base::{Error, ErrorKind, Result};

use crate::cuda::function_table;

/// The major versions that Tutti knows.
pub const NEWEST: u32 = 13;
const OLDEST: u32 = 12;

type Program = *mut c_void;

function_table!(partial pub Nvrtc {
    fn nvrtcVersion(*mut c_int, *mut c_int);
    fn nvrtcGetNumSupportedArchs(*mut c_int);
    fn nvrtcGetSupportedArchs(*mut c_int);
    fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    fn nvrtcDestroyProgram(*mut Program);
    fn nvrtcCompileProgram(Program, c_int, *const *const c_char);
    fn nvrtcGetProgramLogSize(Program, *mut usize);
    fn nvrtcGetProgramLog(Program, *mut u8);
    fn nvrtcGetCUBINSize(Program, *mut usize);
    fn nvrtcGetCUBIN(Program, *mut u8);
    fn nvrtcGetPTXSize(Program, *mut usize);
    fn nvrtcGetPTX(Program, *mut u8);
});

/// An NVRTC of major version `newest` at most.
pub fn find(newest: u32) -> Result<&'static Nvrtc> {
    static FOUND: OnceLock<Nvrtc> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(found);
    }
    let chosen = env::var_os("TUTTI_NVRTC").filter(|path| !path.is_empty()).map(PathBuf::from);
    let is_file =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"));
    let found = match chosen.clone().filter(is_file) {
        Some(file) => open(&file).filter(|nvrtc| nvrtc.version().0 as u32 <= newest),
        None => folders(chosen.clone()).iter().find_map(|folder| {
            (OLDEST..=newest).rev().find_map(|major| open(&folder.join(format!("libnvrtc.so.{major}"))))
        }),
    };
    found.map(|found| FOUND.get_or_init(|| found)).ok_or_else(|| {
        let place = chosen.filter(is_file).map_or(String::new(), |file| format!(" at TUTTI_NVRTC={}", file.display()));
        let package = if newest == OLDEST { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        let message = format!(
            "no NVRTC 12.8 or later that this driver takes was found{place}, and it compiles the GPU kernels; run `pip install {package}` \
             or install the CUDA toolkit, or set TUTTI_NVRTC to the folder that holds libnvrtc.so.{newest}"
        );
        Error::new(ErrorKind::Unavailable, message)
    })
}

/// Where to look, in order: the user's choice, Python's packages, the toolkit, and the loader's own path.
fn folders(chosen: Option<PathBuf>) -> Vec<PathBuf> {
    let paths = |name| {
        env::split_paths(&env::var_os(name).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
    };
    let paths: &dyn Fn(&'static str) -> Vec<PathBuf> = &paths;
    let pythons =
        paths("PATH").into_iter().filter(|bin| bin.join("python3").exists()).map(|bin| bin.join(".."));
    let user = paths("HOME").into_iter().map(|home| home.join(".local"));
    let prefixes =
        [paths("VIRTUAL_ENV"), paths("CONDA_PREFIX")].into_iter().flatten().chain(pythons).chain(user);
    let versions =
        prefixes.chain(["/usr/local".into()]).flat_map(|prefix| entries(&prefix.join("lib"), "python3"));
    let sites = versions.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    let wheels = paths("PYTHONPATH").into_iter().chain(sites);
    let wheels =
        wheels.flat_map(|site| ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|lib| site.join(lib)));
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]
        .into_iter()
        .flat_map(paths)
        .chain(["/usr/local/cuda".into()]);
    let toolkits = toolkits.flat_map(|root| ["lib64", "lib"].map(|lib| root.join(lib)));
    chosen.into_iter().chain(wheels).chain(toolkits).chain([PathBuf::new()]).collect()
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let has_prefix =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
    tutti_base::os::files::entries(folder).filter(has_prefix).collect()
}

fn open(file: &Path) -> Option<Nvrtc> {
    // SAFETY: these are NVIDIA's libraries, from where the user keeps them.
    let load = |file: &Path| unsafe { Library::new(file) }.ok();
    let nvrtc = Nvrtc::bind(Box::leak(Box::new(load(file)?))).ok()?;
    let (major, minor) = nvrtc.version();
    // NVRTC looks for this sibling by bare name, which finds it only if it is loaded already.
    std::mem::forget(load(&file.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))));
    ((major, minor) >= (12, 8)).then_some(nvrtc)
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> = texts.map(|text| CString::new(text).unwrap_or_default()).collect();
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    (owned, pointers)
}

impl Nvrtc {
    pub fn version(&self) -> (c_int, c_int) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { (self.nvrtcVersion)(&raw mut major, &raw mut minor) };
        (major, minor)
    }

    pub fn knows(&self, arch: u32) -> bool {
        let mut count = 0;
        // SAFETY: the first call says how many integers the second writes.
        unsafe {
            (self.nvrtcGetNumSupportedArchs)(&raw mut count);
            let mut archs = vec![0; count as usize];
            (self.nvrtcGetSupportedArchs)(archs.as_mut_ptr());
            archs.contains(&(arch as c_int))
        }
    }

    /// Compiles the first of the named sources, which may include the others, to a cubin or to PTX.
    pub fn compile(&self, sources: &[(&str, &str)], options: &[String], ptx: bool) -> Result<Vec<u8>> {
        let (_names, names) = c_strings(sources.iter().map(|(name, _)| *name));
        let (_texts, texts) = c_strings(sources.iter().map(|(_, text)| *text));
        let (_options, options) = c_strings(options.iter().map(String::as_str));
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, and each output is fetched into a buffer of its stated size.
        unsafe {
            let headers = texts[1..].as_ptr();
            let count = sources.len() as c_int - 1;
            let mut code = (self.nvrtcCreateProgram)(
                &raw mut program,
                texts[0],
                names[0],
                count,
                headers,
                names[1..].as_ptr(),
            );
            if code == 0 {
                code = (self.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            }
            let (size_of_output, get_output) = match (code, ptx) {
                (0, false) => (self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
                (0, true) => (self.nvrtcGetPTXSize, self.nvrtcGetPTX),
                _ => (self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog),
            };
            let mut size = 0;
            size_of_output(program, &raw mut size);
            let mut output = vec![0; size];
            let fetched = get_output(program, output.as_mut_ptr());
            (self.nvrtcDestroyProgram)(&raw mut program);
            if code == 0 && fetched == 0 {
                return Ok(output);
            }
            let log = String::from_utf8_lossy(&output).replace('\0', "");
            const COMPILATION: c_int = 6;
            if code == COMPILATION
                && sources.iter().any(|(name, _)| ["operator.cu", "kernel.cu"].contains(name))
            {
                let lines: Vec<_> = log.lines().take(24).collect();
                return Err(Error::argument(format!("its source does not compile:\n{}", lines.join("\n"))));
            }
            Err(Error::new(
                ErrorKind::Cuda,
                format!("the kernels' compiler failed with error {}: {log}", code.max(fetched)),
            ))
        }
    }
}
