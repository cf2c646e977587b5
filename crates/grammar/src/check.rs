//! The trial compilation by which a gateway checks a grammar.
//!
//! llguidance cannot be interrupted while it compiles, and a few hundred bytes of schema can ask for
//! exponential time and memory. So the trial runs in a child process, which has hard limits and can
//! be killed. A worker compiles only grammars that have passed.

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use llguidance::ParserFactory;
use rlimit::Resource;

use crate::compiler::{compile, factory};
use crate::{GrammarError, Outcome, memory, threads};

/// Processor time for compiling one grammar. A build without optimisation needs several times more.
pub const COMPILE_SECONDS_MAX: u64 = if cfg!(debug_assertions) { 10 } else { 2 };
/// Memory for compiling one grammar, at the peak.
pub const COMPILE_BYTES_MAX: usize = 256 << 20;
/// The only argument of a child.
const CHILD_ARGUMENT: &str = "--check-grammar";

static HAS_CHILD_ENTRY: AtomicBool = AtomicBool::new(false);

/// A program calls this first in `main`, so that [`command`] can start it again as a child. In such
/// a child it does not return.
pub fn child_entry() {
    if env::args_os().skip(1).eq([CHILD_ARGUMENT]) {
        process::exit(run_child().is_err().into());
    }
    HAS_CHILD_ENTRY.store(true, Ordering::Relaxed);
}

/// Prints the cause of a refusal, and nothing for a grammar that passes.
fn run_child() -> io::Result<()> {
    for (resource, limit) in [(Resource::CORE, 0), (Resource::CPU, COMPILE_SECONDS_MAX)] {
        let limit = limit.min(resource.get()?.1);
        resource.set(limit, limit)?;
    }
    let grammar = io::read_to_string(io::stdin())?;
    match trial(&grammar, || memory::abort_beyond(COMPILE_BYTES_MAX)) {
        Ok(()) => Ok(()),
        Err(refusal) => write!(io::stdout(), "{refusal}"),
    }
}

/// Starts a child that reads a grammar from its input. [`verdict`] interprets its output. A program
/// without a [`child_entry`], such as a test, has no such command and checks [`in_process`].
pub fn command() -> Option<Command> {
    if !HAS_CHILD_ENTRY.load(Ordering::Relaxed) {
        return None;
    }
    // On Linux this is the running program even after an upgrade has replaced its file.
    let is_linux = cfg!(target_os = "linux");
    let program = if is_linux { "/proc/self/exe".into() } else { env::current_exe().ok()? };
    let mut command = Command::new(program);
    // In a process group of its own, it outlasts the Ctrl-C that starts a drain.
    command.arg0("baton").arg(CHILD_ARGUMENT).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    Some(command)
}

/// The outer error means that the child failed through no fault of the grammar.
pub fn verdict(child: &Output) -> io::Result<Outcome<()>> {
    let cause = String::from_utf8_lossy(&child.stdout);
    match child.status {
        status if status.signal().is_some() => Ok(Err(GrammarError::TooCostlyToCompile)),
        status if !status.success() => Err(io::Error::other(status.to_string())),
        _ if cause.is_empty() => Ok(Ok(())),
        _ => Ok(Err(GrammarError::Refused(cause.into_owned()))),
    }
}

/// Checks a grammar with no limit on time or memory.
pub fn in_process(grammar: &str) -> Outcome<()> {
    trial(grammar, || ())
}

/// Compiles for a vocabulary of single bytes, which finds what a worker would. It has half of a
/// worker's stack, so a grammar that passes cannot overflow that.
fn trial(grammar: &str, prepare_thread: fn()) -> Outcome<()> {
    static BYTES: LazyLock<ParserFactory> = LazyLock::new(|| {
        factory((0..=u8::MAX).map(|byte| vec![byte]).collect()).expect("bytes make a vocabulary")
    });
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(threads::STACK_BYTES / 2);
        let compiling = builder.spawn_scoped(scope, || {
            prepare_thread();
            compile(&BYTES, grammar)?.check_beginning()
        });
        compiling.expect("a thread can be started").join().expect("llguidance catches its panics")
    })
}
