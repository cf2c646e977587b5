//! The worker as a gateway sees it, over loopback, with the fake executor behind it.

mod admin;
mod faults;
mod group;
mod handoff;
mod harness;
mod images;
mod inspect;
mod leaving;
mod link;
mod waking;
