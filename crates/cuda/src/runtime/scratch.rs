//! Device memory that the layers of one model share. Each layer asks for regions by name, and a
//! region gets the size of the largest request.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use super::{Address, Asleep, Buffer, Stream};
use crate::error::Result;

#[derive(Clone, Default)]
pub struct Region(Arc<OnceLock<Buffer>>);

impl Region {
    pub fn buffer(&self) -> &Buffer {
        self.0.get().expect("scratch memory is allocated before the first step")
    }

    pub fn address(&self) -> Address {
        self.buffer().address()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Contents {
    Activations,
    Counters,
}

#[derive(Default)]
pub struct Scratch(BTreeMap<(Contents, String), (Region, usize)>);

impl Scratch {
    /// A region that holds nothing from one step to the next.
    pub fn activations(&mut self, name: &str, bytes: usize) -> Region {
        self.request(Contents::Activations, name, bytes)
    }

    /// A region that every kernel leaves as it finds it, which is zero.
    pub fn counters(&mut self, name: &str, bytes: usize) -> Region {
        self.request(Contents::Counters, name, bytes)
    }

    fn request(&mut self, contents: Contents, name: &str, bytes: usize) -> Region {
        let (region, size) = self.0.entry((contents, name.to_owned())).or_default();
        *size = bytes.max(*size);
        region.clone()
    }

    /// Follows the last request.
    pub fn allocate(&self, stream: &Stream) -> Result<()> {
        self.allocate_as(stream, Asleep::Zeroed)
    }

    pub fn allocate_as(&self, stream: &Stream, asleep: Asleep) -> Result<()> {
        for (region, bytes) in self.0.values() {
            let buffer = Buffer::sleeping_as(stream.gpu(), *bytes, asleep)?;
            buffer.fill(stream, 0)?;
            let is_first = region.0.set(buffer).is_ok();
            assert!(is_first, "scratch memory is allocated once");
        }
        Ok(())
    }

    #[cfg(all(test, feature = "gpu-tests"))]
    pub fn all_activations(&self) -> impl Iterator<Item = &Buffer> {
        let regions = self.0.iter().filter(|((contents, _), _)| *contents == Contents::Activations);
        regions.map(|(_, (region, _))| region.buffer())
    }
}
