//! Connections in and out: TLS, secrets, and the files that hold them.
//! Invariant: no error and no `Debug` output repeats a secret, or a file that may hold one.

mod accept;
mod census;
mod dial;
mod file;
mod resend;
mod secret;
mod tls;
mod watched;

pub use accept::{Connection, Peer};
pub use census::InUse;
pub use dial::{
    CLUSTER_HEADER, CONNECTION_WINDOW_BYTES, Channel, DialError, Dialer, STREAM_WINDOW_BYTES,
    cluster_header, widened,
};
pub use file::{FileError, read_pem};
pub use secret::{Digest, Secret, Unsendable};
pub use tls::{ClientTls, Identity, ServerTls};
pub use watched::Watched;
