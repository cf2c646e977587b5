//! The wire contracts and their conversions.

pub mod inbound;
pub mod link;

pub use self::baton::v1;

// Generated code finds another package by the nesting of their names.
mod baton {
    /// Messages, clients and servers of the package `baton.v1`.
    #[allow(clippy::large_enum_variant, reason = "generated code")]
    pub mod v1 {
        tonic::include_proto!("baton.v1");
    }
}

/// KServe's protocol, version 2, with Triton's extensions.
#[allow(clippy::enum_variant_names, reason = "generated code")]
pub mod inference {
    tonic::include_proto!("inference");
}

/// The encoded `FileDescriptorSet` of every contract, comments included, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
