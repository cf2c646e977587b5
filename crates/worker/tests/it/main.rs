//! The worker as a gateway sees it, over loopback, with the fake executor behind it.

mod faults;
mod harness;
mod inspect;
mod link;
