use std::cell::Cell;
use std::sync::mpsc::{self, Receiver};

use baton_core::{CopyEvent, PageId};
use baton_engine::{DeviceError, HostPages, PageLayout};

use super::*;

/// So that a slab has a few.
const PAGE_BYTES: usize = 8 << 20;
const MARGIN: u64 = 1 << 30;

thread_local! {
    static AVAILABLE: Cell<u64> = const { Cell::new(2 * MARGIN) };
}

/// A page is one value over and over. At first that is its id, and a page beyond the pool fails.
struct Pool {
    pages: Mutex<Vec<u8>>,
    before_import: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl PageStore for Pool {
    fn layout(&self) -> PageLayout {
        PageLayout { planes: 1, plane_bytes: PAGE_BYTES }
    }

    fn export(&self, pages: &[PageId]) -> Result<HostPages, DeviceError> {
        let value = lock(&self.pages).get(pages[0].0 as usize).copied();
        Ok(Box::new(vec![value.ok_or(DeviceError("a fault".into()))?; PAGE_BYTES]))
    }

    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError> {
        lock(&self.before_import).take().into_iter().for_each(|task| task());
        lock(&self.pages)[pages[0].0 as usize] = bytes[PAGE_BYTES - 1];
        Ok(())
    }
}

struct Rig {
    pool: Arc<Pool>,
    host: Arc<Host>,
    growth: Growth,
    events: Receiver<CopyEvent>,
}

impl Rig {
    /// It may have ten pages, and keeps two free.
    fn new() -> Self {
        let pool = Pool { pages: Mutex::new((0..10).collect()), before_import: Mutex::default() };
        let (pool, (sender, events)) = (Arc::new(pool), mpsc::channel());
        let host = Arc::new(Host::new(pool.clone()));
        let budget = HostBudget { bytes: 0, margin: MARGIN, available: || AVAILABLE.get() };
        Self { growth: Growth::new(host.clone(), budget, sender, 10, 2), pool, host, events }
    }

    /// Returns the free pages, and the capacities that the scheduler is told.
    fn settle(&mut self, available: u64) -> (usize, Vec<u64>) {
        AVAILABLE.set(available);
        (0..10).for_each(|_| self.growth.adjust());
        let capacities = self.events.try_iter().map(|event| match event {
            CopyEvent::Resized { capacity, .. } => capacity,
            other => panic!("{other:?}"),
        });
        (lock(&self.host.state).free.len(), capacities.collect())
    }

    fn load(&self, name: u8, pages: &[u32]) -> Option<Vec<u8>> {
        self.host.find(&block(name, pages)).unwrap()().ok()?;
        Some(pages.iter().map(|&page| lock(&self.pool.pages)[page as usize]).collect())
    }
}

fn block(name: u8, pages: &[u32]) -> [BlockPages; 1] {
    [BlockPages { name: PageHash([name; 32]), pages: pages.iter().copied().map(PageId).collect() }]
}

fn save(host: &Host, evicted: &[u8], name: u8, pages: &[u32]) -> bool {
    let evicted = evicted.iter().map(|&name| PageHash([name; 32])).collect();
    host.save(evicted, &block(name, pages), &|| ()).0 == 1
}

#[test]
fn it_grows_ahead_of_its_use_up_to_its_limit() {
    let mut rig = Rig::new();
    for (name, free) in [(1, 4), (2, 5), (3, 2)] {
        assert_eq!(rig.settle(2 * MARGIN), (free, vec![]));
        assert!(save(&rig.host, &[], name, &[1, 2, 3][..free.min(3)]));
    }
    assert_eq!(rig.settle(2 * MARGIN), (2, vec![]));
    assert!(save(&rig.host, &[], 4, &[1, 2]));
    assert_eq!(rig.settle(2 * MARGIN), (0, vec![]));
    assert_eq!(rig.load(2, &[9, 7, 8]), Some(vec![1, 2, 3]));
}

#[test]
fn it_leaves_its_margin_and_gives_all_back_when_others_take_that() {
    let mut rig = Rig::new();
    rig.settle(2 * MARGIN);
    assert!(save(&rig.host, &[], 1, &[1, 2, 3]));

    assert_eq!(rig.settle(MARGIN), (1, vec![4]));
    assert!(!save(&rig.host, &[], 2, &[4, 5]));
    assert!(rig.load(1, &[7, 8, 9]).is_some());

    assert_eq!(rig.settle(MARGIN / 4), (0, vec![0]));
    assert_eq!(rig.load(1, &[7, 8, 9]), None);
    assert_eq!(rig.settle(2 * MARGIN), (4, vec![10]));
}

#[test]
fn a_copy_that_fails_stores_nothing_and_loses_no_memory() {
    let mut rig = Rig::new();
    rig.settle(2 * MARGIN);
    assert!(!save(&rig.host, &[], 1, &[1, 99]));
    assert_eq!((rig.load(1, &[8, 9]), rig.settle(2 * MARGIN).0), (None, 4));
}

#[test]
fn a_block_that_is_evicted_in_mid_load_is_not_overwritten() {
    let mut rig = Rig::new();
    rig.settle(2 * MARGIN);
    assert!(save(&rig.host, &[], 1, &[1, 2]));
    let host = rig.host.clone();
    *lock(&rig.pool.before_import) = Some(Box::new(move || assert!(save(&host, &[1], 2, &[3, 4]))));
    assert_eq!(rig.load(1, &[8, 9]), Some(vec![1, 2]));
    assert_eq!((rig.load(1, &[8, 9]), lock(&rig.host.state).free.len()), (None, 2));
}
