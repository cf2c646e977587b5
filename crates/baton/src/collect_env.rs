//! `baton collect-env`.

use std::env::consts::{ARCH, OS};
use std::io::{self, Write};

pub fn print() -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "Baton: {} for {ARCH} {OS}", env!("CARGO_PKG_VERSION"))?;
    baton_loader::gpu_report().iter().try_for_each(|(part, found)| writeln!(out, "{part}: {found}"))
}
