//! The wire contracts and their conversions.

pub mod link;

/// Messages, clients and servers of the package `baton.v1`.
#[allow(clippy::large_enum_variant, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("baton.v1");
}

/// The encoded `FileDescriptorSet` of every contract, comments included, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
