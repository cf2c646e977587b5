//! Serves real packages, which `cargo xtask torch` has compiled, in real child processes.

mod batching;
mod faults;
mod harness;
mod loading;
mod sequences;

/// The tests start this program again to run a package.
#[test]
#[ignore = "it is the child process of the other tests"]
fn child() {
    if std::env::args().any(|argument| argument == "--exact") {
        baton_repository::run_child();
    }
}
