//! The KV pool's memory, and the copies in and out of it.

mod checksum;
mod copier;
mod host;
mod pair;
mod pool;
mod store;
mod strided;

pub use checksum::Checksum;
pub use pool::Pool;
pub use store::Store;
pub use strided::Pages;
