//! Compiles a kernel with NVRTC, or finds it in the cache on disk. Needs no GPU.

use std::{
    env,
    ffi::{CStr, CString},
    fmt, fs, io,
    io::Write,
    path::{Path, PathBuf},
    ptr,
};

use cudarc::nvrtc::{result::NvrtcError, sys};

use super::{
    kernels::{FILES, File},
    libraries::Nvrtc,
    wgmma,
};
use crate::{CudaError, error::Result};

/// Everything that decides a kernel's machine code.
#[derive(Clone)]
pub struct Source {
    pub file: File,
    /// Macros, by name and value.
    constants: Vec<(&'static str, String)>,
    wgmma_widths: Vec<usize>,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {:?}", self.file.name, self.constants)
    }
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
    pub fn new(file: File) -> Self {
        Self { file, constants: Vec::new(), wgmma_widths: Vec::new() }
    }

    /// Defines a macro.
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.constants.push((name, value.to_string()));
        self
    }

    /// Defines a macro as 1 or 0.
    pub fn with_flag(self, name: &'static str, on: bool) -> Self {
        self.with(name, u8::from(on))
    }

    /// Generates the `wgmma` wrappers for these numbers of columns.
    pub fn with_wgmma(self, widths: &[usize]) -> Self {
        Self { wgmma_widths: widths.to_vec(), ..self }
    }

    pub fn entry(&self) -> &'static str {
        self.file.entry().expect("a source is a kernel, not a header")
    }

    /// A cache that is damaged or cannot be written costs only time.
    pub fn cubin(&self, capability: u32, cache: Option<&Path>) -> Result<Vec<u8>> {
        let name = self.cache_name(capability)?;
        let path = cache.map(|folder| folder.join(name));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let Compiled { cubin, log } = self.compile(capability)?;
        tracing::debug!(kernel = self.file.name, log, "compiled");
        if let Some(Err(error)) = path.as_deref().map(|path| write_cached(path, &cubin)) {
            tracing::warn!(?path, %error, "could not cache a kernel; the next start compiles it again");
        }
        Ok(cubin)
    }

    pub fn compile(&self, capability: u32) -> Result<Compiled> {
        let failed = |log: String| CudaError::Compile { kernel: self.file.name, log };
        let program = Program::new(Nvrtc::get()?, self.file, &self.headers());
        let program = program.map_err(|error| failed(error.to_string()))?;
        let cubin = program.compile(&self.options(capability));
        let log = program.log().map_err(|error| failed(error.to_string()))?;
        match cubin {
            Ok(cubin) => Ok(Compiled { cubin, log }),
            Err(error) => Err(failed(format!("{error}\n{log}"))),
        }
    }

    fn headers(&self) -> Vec<(&'static str, String)> {
        let generated = ("wgmma.cuh", wgmma::header(&self.wgmma_widths));
        let headers = FILES.iter().filter(|file| file.name.ends_with(".cuh"));
        headers.map(|file| (file.name, file.text.to_owned())).chain([generated]).collect()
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

    fn cache_name(&self, capability: u32) -> Result<String> {
        let version = Nvrtc::get()?.version();
        let inputs =
            format!("{:?}", (version, self.options(capability), self.file, self.headers()));
        Ok(format!("{}-{}", self.entry(), &blake3::hash(inputs.as_bytes()).to_hex()[..32]))
    }
}

struct Program {
    nvrtc: &'static Nvrtc,
    raw: sys::nvrtcProgram,
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources and options have no NUL")
}

impl Program {
    fn new(
        nvrtc: &'static Nvrtc,
        file: File,
        headers: &[(&str, String)],
    ) -> Result<Self, NvrtcError> {
        nvrtc.load_builtins();
        let (name, text) = (c_string(file.name), c_string(file.text));
        let headers: Vec<_> =
            headers.iter().map(|(name, text)| (c_string(name), c_string(text))).collect();
        let (names, texts): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let (mut raw, count) = (ptr::null_mut(), headers.len() as i32);
        let create = nvrtc.nvrtcCreateProgram;
        // SAFETY: both lists have `count` strings, and NVRTC copies all of its inputs.
        unsafe {
            create(&mut raw, text.as_ptr(), name.as_ptr(), count, texts.as_ptr(), names.as_ptr())
        }
        .result()?;
        Ok(Self { nvrtc, raw })
    }

    /// Returns the cubin.
    fn compile(&self, options: &[String]) -> Result<Vec<u8>, NvrtcError> {
        let options: Vec<_> = options.iter().map(|option| c_string(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (Self { nvrtc, raw }, mut size) = (self, 0);
        // SAFETY: the program is live, the options outlive the call, and the cubin's buffer has the
        // size that NVRTC asks for.
        unsafe {
            (nvrtc.nvrtcCompileProgram)(*raw, pointers.len() as i32, pointers.as_ptr()).result()?;
            (nvrtc.nvrtcGetCUBINSize)(*raw, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            (nvrtc.nvrtcGetCUBIN)(*raw, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        }
    }

    fn log(&self) -> Result<String, NvrtcError> {
        let (Self { nvrtc, raw }, mut size) = (self, 0);
        // SAFETY: the program is live, the buffer has the size that NVRTC asks for, and the log ends
        // in a NUL.
        unsafe {
            (nvrtc.nvrtcGetProgramLogSize)(*raw, &mut size).result()?;
            let mut log = vec![0; size];
            (nvrtc.nvrtcGetProgramLog)(*raw, log.as_mut_ptr()).result()?;
            Ok(CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned())
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the program's one owner.
        let _ = unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.raw) };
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
        let text =
            "#define KERNEL extern \"C\" __global__\nKERNEL void put(int* p) { *p = VALUE; }";
        Source::new(File { name: "put.cu", text }).with("VALUE", value)
    }

    #[test]
    fn the_cache_is_used_and_keyed_by_constants_and_target() {
        let cache = tempfile::tempdir().unwrap();
        source(1).cubin(90, Some(cache.path())).unwrap();
        write_cached(&cache.path().join(source(1).cache_name(90).unwrap()), b"planted").unwrap();
        assert_eq!(source(1).cubin(90, Some(cache.path())).unwrap(), b"planted");
        assert_ne!(source(2).cubin(90, Some(cache.path())).unwrap(), b"planted");
        assert_ne!(source(1).cubin(80, Some(cache.path())).unwrap(), b"planted");
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let cache = tempfile::tempdir().unwrap();
        let cubin = source(1).cubin(90, Some(cache.path())).unwrap();
        let path = cache.path().join(source(1).cache_name(90).unwrap());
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
