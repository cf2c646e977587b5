//! The fake executor's pool as a page store. Its pairs are channels within the process.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use baton_core::{PAGE_TOKENS, PageId};
use baton_engine::{
    Abort, DeviceError, DevicePair, HostPages, PageLayout, PageStore, Pairing, Side,
};

use crate::Setup;
use crate::model::mix;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

type Page = [u64; PAGE_TOKENS];
type Wire = (Option<Sender<Vec<u8>>>, Option<Receiver<Vec<u8>>>);

/// A ticket is an index here. Each side takes its end.
static WIRES: Mutex<Vec<Wire>> = Mutex::new(Vec::new());

/// What happens to all that a pair sends.
#[derive(Clone, Copy, Debug)]
pub enum WireFault {
    Lost,
    Changed,
}

#[derive(Clone)]
pub(crate) struct Pages {
    pool: Arc<Mutex<Vec<Page>>>,
    wire_fault: Option<WireFault>,
}

impl Pages {
    pub fn new(setup: &Setup) -> Self {
        let pool = vec![[u64::MAX; PAGE_TOKENS]; setup.kv_pages as usize];
        Self { pool: Arc::new(Mutex::new(pool)), wire_fault: setup.wire_fault }
    }

    pub fn wipe(&self) {
        self.lock().fill([u64::MAX; PAGE_TOKENS]);
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<Page>> {
        self.pool.lock().unwrap()
    }
}

impl PageStore for Pages {
    fn layout(&self) -> PageLayout {
        PageLayout { planes: 1, plane_bytes: size_of::<Page>() }
    }

    fn export(&self, pages: &[PageId]) -> Result<HostPages, DeviceError> {
        let pool = self.lock();
        let cells = pages.iter().flat_map(|page| pool[page.0 as usize]);
        Ok(Box::new(cells.flat_map(u64::to_le_bytes).collect::<Vec<_>>()))
    }

    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError> {
        assert_eq!(bytes.len(), pages.len() * size_of::<Page>());
        let mut pool = self.lock();
        for (page, cells) in pages.iter().zip(bytes.as_chunks().0.as_chunks().0) {
            pool[page.0 as usize] = cells.map(u64::from_le_bytes);
        }
        Ok(())
    }

    fn pairing(&self) -> Result<&dyn Pairing, DeviceError> {
        Ok(self)
    }
}

impl Pairing for Pages {
    fn ticket(&self) -> Result<Vec<u8>, DeviceError> {
        let (mut wires, (sender, receiver)) = (WIRES.lock().unwrap(), mpsc::channel());
        wires.push((Some(sender), Some(receiver)));
        Ok((wires.len() - 1).to_le_bytes().into())
    }

    fn pair(
        &self,
        ticket: &[u8],
        side: Side,
        capacity: usize,
        abort: &Abort,
    ) -> Result<Box<dyn DevicePair>, DeviceError> {
        let wire = &mut WIRES.lock().unwrap()[usize::from_le_bytes(ticket.try_into().unwrap())];
        let wire = match side {
            Side::Sender => (wire.0.take(), None),
            Side::Receiver => (None, wire.1.take()),
        };
        Ok(Box::new(Pair { pages: self.clone(), wire, capacity, abort: abort.clone() }))
    }
}

struct Pair {
    pages: Pages,
    wire: Wire,
    capacity: usize,
    abort: Abort,
}

impl DevicePair for Pair {
    fn transfer(&mut self, pages: &[PageId]) -> Result<u64, DeviceError> {
        assert!(pages.len() <= self.capacity, "the pages do not fit the pair");
        self.exchange(pages)?;
        let pool = self.pages.lock();
        Ok(pages.iter().flat_map(|page| pool[page.0 as usize]).fold(0, mix))
    }
}

impl Pair {
    fn exchange(&self, pages: &[PageId]) -> Result<(), DeviceError> {
        let gone = || DeviceError("the other side has gone".into());
        match &self.wire {
            (Some(sender), _) => {
                let mut bytes = (*self.pages.export(pages)?).as_ref().to_vec();
                match self.pages.wire_fault {
                    Some(WireFault::Lost) => return Ok(()),
                    Some(WireFault::Changed) => bytes[0] ^= 1,
                    None => {}
                }
                sender.send(bytes).map_err(|_| gone())
            }
            (_, receiver) => loop {
                self.abort.check()?;
                match receiver.as_ref().expect("a ticket is good once").recv_timeout(POLL_INTERVAL)
                {
                    Ok(bytes) => return self.pages.import(pages, &bytes),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Err(gone()),
                }
            },
        }
    }
}
