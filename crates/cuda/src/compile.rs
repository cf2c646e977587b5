//! Compiles a kernel with NVRTC, or finds it in the cache on disk. Needs no GPU.

use std::{
    env,
    ffi::{CStr, CString},
    fs, io,
    io::Write,
    path::{Path, PathBuf},
    ptr,
};

use cudarc::nvrtc::{result, sys};

use crate::{CudaError, error::Result};

/// A file of `kernels/`, by name and text.
macro_rules! kernel_file {
    ($name:literal) => {
        ($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/", $name)))
    };
}
pub(crate) use kernel_file;

const HEADERS: [(&str, &str); 8] = [
    kernel_file!("attention.cuh"),
    kernel_file!("common.cuh"),
    kernel_file!("experts.cuh"),
    kernel_file!("fp8.cuh"),
    kernel_file!("hopper.cuh"),
    kernel_file!("kv.cuh"),
    kernel_file!("sampling.cuh"),
    kernel_file!("step.cuh"),
];

/// Everything that decides a kernel's machine code.
#[derive(Clone)]
pub struct Source {
    pub file: (&'static str, &'static str),
    pub entry: &'static str,
    /// Macros, by name and value.
    pub constants: Vec<(&'static str, String)>,
    pub wgmma_widths: Vec<usize>,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, then the registers and spills.
    pub log: String,
}

/// `$XDG_CACHE_HOME/baton/kernels`, or the same under `~/.cache`.
pub fn default_cache() -> Option<PathBuf> {
    let set = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let root = set.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(root.join("baton/kernels"))
}

impl Source {
    /// A cache that is damaged or cannot be written costs only time.
    pub fn cubin(&self, capability: u32, cache: Option<&Path>) -> Result<Vec<u8>> {
        let path = cache.map(|folder| folder.join(self.cache_name(capability)));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let Compiled { cubin, log } = self.compile(capability)?;
        tracing::debug!(kernel = self.file.0, log, "compiled");
        if let Some(Err(error)) = path.as_deref().map(|path| write_cached(path, &cubin)) {
            tracing::warn!(?path, %error, "could not cache a kernel; the next start compiles it again");
        }
        Ok(cubin)
    }

    pub fn compile(&self, capability: u32) -> Result<Compiled> {
        let failed = |log: String| CudaError::Compile { kernel: self.file.0, log };
        let program =
            Program::new(self.file, &self.headers()).map_err(|e| failed(e.to_string()))?;
        // SAFETY: the program is live throughout, the log ends in a NUL, and the cubin's buffer has
        // the size that NVRTC asks for.
        unsafe {
            let compiled = result::compile_program(program.0, &self.options(capability));
            let log = result::get_program_log(program.0).map_err(|e| failed(e.to_string()))?;
            let log = CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned();
            let mut size = 0;
            let fetched = compiled.and_then(|()| {
                sys::nvrtcGetCUBINSize(program.0, &mut size).result()?;
                let mut cubin = vec![0u8; size];
                sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result()?;
                Ok(cubin)
            });
            match fetched {
                Ok(cubin) => Ok(Compiled { cubin, log }),
                Err(error) => Err(failed(format!("{error}\n{log}"))),
            }
        }
    }

    fn headers(&self) -> Vec<(&'static str, String)> {
        let generated = ("wgmma.cuh", crate::wgmma::header(&self.wgmma_widths));
        HEADERS.iter().map(|&(name, text)| (name, text.to_owned())).chain([generated]).collect()
    }

    fn options(&self, capability: u32) -> Vec<String> {
        // Hopper's own instructions exist only in its architecture-specific target.
        let suffix = if capability == 90 { "a" } else { "" };
        let fixed = ["--std=c++17", "--fmad=false", "--ptxas-options=-v"].map(str::to_owned);
        let constants = self.constants.iter().map(|(name, value)| format!("-D{name}={value}"));
        [format!("-arch=sm_{capability}{suffix}")]
            .into_iter()
            .chain(fixed)
            .chain(constants)
            .collect()
    }

    fn cache_name(&self, capability: u32) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both integers outlive the call.
        let _ = unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
        let inputs =
            format!("{:?}", (major, minor, self.options(capability), self.file, self.headers()));
        format!("{}-{}", self.entry, &blake3::hash(inputs.as_bytes()).to_hex()[..32])
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn new(file: (&str, &str), headers: &[(&str, String)]) -> Result<Self, result::NvrtcError> {
        let c_string = |text: &str| CString::new(text).expect("kernel sources have no NUL");
        let (name, text) = (c_string(file.0), c_string(file.1));
        let headers: Vec<_> =
            headers.iter().map(|(name, text)| (c_string(name), c_string(text))).collect();
        let (names, texts): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let (mut raw, count) = (ptr::null_mut(), headers.len() as i32);
        // SAFETY: both lists have `count` strings, and NVRTC copies all of its inputs.
        unsafe {
            sys::nvrtcCreateProgram(
                &mut raw,
                text.as_ptr(),
                name.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            )
        }
        .result()?;
        Ok(Self(raw))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the program's one owner.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

/// A cached file is the hash of a cubin, then the cubin.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (hash, cubin) = bytes.split_first_chunk::<{ blake3::OUT_LEN }>()?;
    (blake3::hash(cubin) == *hash).then(|| cubin.to_vec())
}

fn write_cached(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("the path was joined to a folder");
    fs::create_dir_all(folder)?;
    // Workers that share the cache must never see half a file.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(blake3::hash(cubin).as_bytes())?;
    file.write_all(cubin)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(value: u32) -> Source {
        Source {
            file: ("put.cu", r#"extern "C" __global__ void put(int* p) { *p = VALUE; }"#),
            entry: "put",
            constants: vec![("VALUE", value.to_string())],
            wgmma_widths: Vec::new(),
        }
    }

    #[test]
    fn the_cache_is_used_and_keyed_by_constants_and_target() {
        let cache = tempfile::tempdir().unwrap();
        source(1).cubin(90, Some(cache.path())).unwrap();
        write_cached(&cache.path().join(source(1).cache_name(90)), b"planted").unwrap();
        assert_eq!(source(1).cubin(90, Some(cache.path())).unwrap(), b"planted");
        assert_ne!(source(2).cubin(90, Some(cache.path())).unwrap(), b"planted");
        assert_ne!(source(1).cubin(80, Some(cache.path())).unwrap(), b"planted");
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let cache = tempfile::tempdir().unwrap();
        let cubin = source(1).cubin(90, Some(cache.path())).unwrap();
        let path = cache.path().join(source(1).cache_name(90));
        let whole = fs::read(&path).unwrap();
        let flipped = [&whole[..100], &[!whole[100]], &whole[101..]].concat();
        for damaged in [&[][..], &whole[..whole.len() / 2], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(source(1).cubin(90, Some(cache.path())).unwrap(), cubin);
            assert_eq!(fs::read(&path).unwrap(), whole);
        }
    }

    #[test]
    fn a_cache_that_cannot_be_written_is_no_error() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        assert!(source(1).cubin(90, Some(not_a_folder.path())).unwrap().starts_with(b"\x7fELF"));
    }
}
