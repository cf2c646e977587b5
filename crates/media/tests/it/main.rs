//! Files that Pillow has written, and servers on loopback.

mod decode;
mod fetch;
mod urls;
