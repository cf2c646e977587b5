//! Loads NVIDIA's libraries by the names of the versions that Baton is written for.
//!
//! cudarc would take the first of many names that it finds, which may be CUDA 12's, and never tries
//! `libnccl.so.2`. So it only supplies the types.
//!
//! A wheel that was installed with Baton's goes before the system's library path, so that the same
//! `pip install` gives the same bits on every host.
#![allow(non_snake_case, reason = "the functions keep NVIDIA's names")]

use std::{
    ffi::{c_char, c_int, c_void},
    sync::{LazyLock, OnceLock},
};

use cudarc::{cublaslt::sys as lt, nccl::sys as nccl, nvrtc::sys as nvrtc};
use libloading::Library;

use super::wheels;
use crate::{CudaError, error::Result};

/// Declares a table of functions, and `get`, which loads it once.
macro_rules! library {
    ($name:ident, $file:literal, $remedy:expr, { $($function:ident($($input:ty),*) -> $output:ty;)* }) => {
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($input),*) -> $output,)*
            _library: Library,
        }

        impl $name {
            pub fn get() -> Result<&'static Self> {
                // SAFETY: the library's initialisers have no preconditions, each signature is that
                // of its header, and the library stays loaded as long as the table lives.
                static LOADED: LazyLock<Result<$name, libloading::Error>> = LazyLock::new(|| unsafe {
                    let library = open($file)?;
                    Ok($name { $($function: *library.get(stringify!($function))?,)* _library: library })
                });
                LOADED.as_ref().map_err(|error| unavailable($file, error, $remedy))
            }
        }
    };
}

/// # Safety
///
/// The library's initialisers must have no preconditions.
unsafe fn open(file: &str) -> Result<Library, libloading::Error> {
    let path = wheels::find(file).unwrap_or(file.into());
    // SAFETY: the caller's.
    unsafe { Library::new(&path) }
}

fn unavailable(file: &str, error: &dyn std::error::Error, remedy: &str) -> CudaError {
    let cause = error.source().unwrap_or(error);
    CudaError::Unavailable(format!("{file} cannot be loaded ({cause}); {remedy}"))
}

const INSTALL_CUDA: &str = "install Baton's wheel with its `cuda` extra, or put the libraries of \
                            CUDA 13 on LD_LIBRARY_PATH";
const INSTALL_NCCL: &str = "joining GPUs needs NCCL, so install Baton's wheel with its `cuda` \
                            extra, or put NCCL on LD_LIBRARY_PATH";

library!(Nvrtc, "libnvrtc.so.13", INSTALL_CUDA, {
    nvrtcVersion(*mut c_int, *mut c_int) -> nvrtc::nvrtcResult;
    nvrtcCreateProgram(
        *mut nvrtc::nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char
    ) -> nvrtc::nvrtcResult;
    nvrtcCompileProgram(nvrtc::nvrtcProgram, c_int, *const *const c_char) -> nvrtc::nvrtcResult;
    nvrtcGetProgramLogSize(nvrtc::nvrtcProgram, *mut usize) -> nvrtc::nvrtcResult;
    nvrtcGetProgramLog(nvrtc::nvrtcProgram, *mut c_char) -> nvrtc::nvrtcResult;
    nvrtcGetCUBINSize(nvrtc::nvrtcProgram, *mut usize) -> nvrtc::nvrtcResult;
    nvrtcGetCUBIN(nvrtc::nvrtcProgram, *mut c_char) -> nvrtc::nvrtcResult;
    nvrtcDestroyProgram(*mut nvrtc::nvrtcProgram) -> nvrtc::nvrtcResult;
});

impl Nvrtc {
    /// Such as `13.0`.
    pub fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both integers outlive the call, which fails only for a null pointer.
        let _ = unsafe { (self.nvrtcVersion)(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }

    /// When it first compiles, NVRTC opens its builtins by name alone, which finds a wheel's
    /// only if they are loaded already.
    pub fn load_builtins(&self) {
        static BUILTINS: OnceLock<Option<Library>> = OnceLock::new();
        BUILTINS.get_or_init(|| {
            let path = wheels::find(&format!("libnvrtc-builtins.so.{}", self.version()))?;
            // SAFETY: its initialisers have no preconditions. If it fails, the compile says so.
            unsafe { Library::new(&path) }.ok()
        });
    }
}

type Layout = lt::cublasLtMatrixLayout_t;

library!(CublasLt, "libcublasLt.so.13", INSTALL_CUDA, {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut lt::cublasLtHandle_t) -> lt::cublasStatus_t;
    cublasLtDestroy(lt::cublasLtHandle_t) -> lt::cublasStatus_t;
    cublasLtMatrixLayoutCreate(*mut Layout, lt::cudaDataType, u64, u64, i64) -> lt::cublasStatus_t;
    cublasLtMatrixLayoutDestroy(Layout) -> lt::cublasStatus_t;
    cublasLtMatmulDescCreate(
        *mut lt::cublasLtMatmulDesc_t, lt::cublasComputeType_t, lt::cudaDataType
    ) -> lt::cublasStatus_t;
    cublasLtMatmulDescDestroy(lt::cublasLtMatmulDesc_t) -> lt::cublasStatus_t;
    cublasLtMatmulDescSetAttribute(
        lt::cublasLtMatmulDesc_t, lt::cublasLtMatmulDescAttributes_t, *const c_void, usize
    ) -> lt::cublasStatus_t;
    cublasLtMatmulPreferenceCreate(*mut lt::cublasLtMatmulPreference_t) -> lt::cublasStatus_t;
    cublasLtMatmulPreferenceDestroy(lt::cublasLtMatmulPreference_t) -> lt::cublasStatus_t;
    cublasLtMatmulPreferenceSetAttribute(
        lt::cublasLtMatmulPreference_t, lt::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
    ) -> lt::cublasStatus_t;
    cublasLtMatmulAlgoGetHeuristic(
        lt::cublasLtHandle_t, lt::cublasLtMatmulDesc_t, Layout, Layout, Layout, Layout,
        lt::cublasLtMatmulPreference_t, c_int, *mut lt::cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> lt::cublasStatus_t;
    cublasLtMatmul(
        lt::cublasLtHandle_t, lt::cublasLtMatmulDesc_t, *const c_void, *const c_void, Layout,
        *const c_void, Layout, *const c_void, *const c_void, Layout, *mut c_void, Layout,
        *const lt::cublasLtMatmulAlgo_t, *mut c_void, usize, lt::cudaStream_t
    ) -> lt::cublasStatus_t;
});

impl CublasLt {
    pub fn version(&self) -> usize {
        // SAFETY: it has no preconditions.
        unsafe { (self.cublasLtGetVersion)() }
    }
}

library!(Nccl, "libnccl.so.2", INSTALL_NCCL, {
    ncclGetErrorString(nccl::ncclResult_t) -> *const c_char;
    ncclGetVersion(*mut c_int) -> nccl::ncclResult_t;
    ncclGetUniqueId(*mut nccl::ncclUniqueId) -> nccl::ncclResult_t;
    ncclCommInitRank(*mut nccl::ncclComm_t, c_int, nccl::ncclUniqueId, c_int) -> nccl::ncclResult_t;
    ncclCommAbort(nccl::ncclComm_t) -> nccl::ncclResult_t;
    ncclCommGetAsyncError(nccl::ncclComm_t, *mut nccl::ncclResult_t) -> nccl::ncclResult_t;
    ncclBroadcast(
        *const c_void, *mut c_void, usize, nccl::ncclDataType_t, c_int, nccl::ncclComm_t,
        nccl::cudaStream_t
    ) -> nccl::ncclResult_t;
    ncclAllReduce(
        *const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclRedOp_t, nccl::ncclComm_t,
        nccl::cudaStream_t
    ) -> nccl::ncclResult_t;
    ncclSend(
        *const c_void, usize, nccl::ncclDataType_t, c_int, nccl::ncclComm_t, nccl::cudaStream_t
    ) -> nccl::ncclResult_t;
    ncclRecv(
        *mut c_void, usize, nccl::ncclDataType_t, c_int, nccl::ncclComm_t, nccl::cudaStream_t
    ) -> nccl::ncclResult_t;
    ncclAllGather(
        *const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclComm_t, nccl::cudaStream_t
    ) -> nccl::ncclResult_t;
    ncclReduceScatter(
        *const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclRedOp_t, nccl::ncclComm_t,
        nccl::cudaStream_t
    ) -> nccl::ncclResult_t;
});

impl Nccl {
    /// Such as `2.28.9`.
    pub fn version(&self) -> String {
        let mut code = 0;
        // SAFETY: the integer outlives the call, which fails only for a null pointer.
        let _ = unsafe { (self.ncclGetVersion)(&mut code) };
        format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path, process::Command};

    use super::*;

    const NCCL_FUNCTIONS: &str = "GetErrorString GetUniqueId CommInitRank CommAbort AllReduce Send \
                                  Recv AllGather ReduceScatter CommGetAsyncError Broadcast GetVersion";
    const OLD_NVRTC: &str = "int nvrtcVersion(int* major, int* minor) { *major = 12; return 0; }";

    fn build_library(folder: &Path, name: &str, source: &str) {
        let file = folder.join("source.c");
        fs::write(&file, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).arg(folder.join(name)).arg(file);
        assert!(cc.status().unwrap().success());
    }

    /// A process reads its library path as it starts, so this test runs itself again with a new one.
    #[test]
    fn libraries_are_found_by_the_names_of_their_versions() {
        if env::var_os("HAS_DECOYS").is_some() {
            assert!(Nvrtc::get().unwrap().version().starts_with("13."));
            Nccl::get().unwrap();
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let functions = NCCL_FUNCTIONS.split(' ').map(|name| format!("void nccl{name}() {{}}\n"));
        build_library(folder.path(), "libnccl.so.2", &functions.collect::<String>());
        for name in ["libnvrtc.so", "libnvrtc.so.12"] {
            build_library(folder.path(), name, OLD_NVRTC);
        }
        let rest = env::var("LD_LIBRARY_PATH").unwrap_or_default();
        let output = Command::new(env::current_exe().unwrap())
            .arg("libraries_are_found_by_the_names_of_their_versions")
            .env("HAS_DECOYS", "1")
            .env("LD_LIBRARY_PATH", format!("{}:{rest}", folder.path().display()))
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}
