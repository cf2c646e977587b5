//! A hold of the scheduler's, as a value.

use std::sync::Arc;

use baton_core::{DecodeFirstScheduler, PageHash, PageId, RequestId};
use baton_engine::StepLoop;
use tokio::sync::oneshot;

/// Dropping it frees its pages, so whatever copies them has a share in it.
pub(super) struct Hold {
    step_loop: Arc<StepLoop>,
    id: RequestId,
}

/// Some of a hold's pages, for one copy. Its fields are private, so that no closure can capture
/// the pages without the hold.
pub(super) struct HeldPages {
    pages: Vec<PageId>,
    _hold: Arc<Hold>,
}

impl Hold {
    /// The step loop reports the pages as it pins them.
    pub fn export(step_loop: &Arc<StepLoop>, id: RequestId, names: Vec<PageHash>) -> Arc<Self> {
        let hold = Arc::new(Self { step_loop: step_loop.clone(), id });
        hold.tell(move |scheduler| scheduler.begin_export(id, &names));
        hold
    }

    /// With the pages that the cache lacks, or `None` if the pool has no room for them.
    pub async fn import(
        step_loop: &Arc<StepLoop>,
        id: RequestId,
        names: Vec<PageHash>,
    ) -> Option<(Arc<Self>, Vec<PageId>)> {
        let hold = Arc::new(Self { step_loop: step_loop.clone(), id });
        let (reply, pages) = oneshot::channel();
        hold.tell(move |scheduler| drop(reply.send(scheduler.begin_import(id, &names))));
        Some((hold, pages.await.ok()??))
    }

    pub fn lend(self: &Arc<Self>, pages: &[PageId]) -> HeldPages {
        HeldPages { pages: pages.to_vec(), _hold: self.clone() }
    }

    /// Enters the request's first `count` pages into the cache.
    pub fn land(&self, count: usize) {
        let id = self.id;
        self.tell(move |scheduler| scheduler.land(id, count));
    }

    fn tell(&self, task: impl FnOnce(&mut DecodeFirstScheduler) + Send + 'static) {
        self.step_loop.run(|engine| {
            task(engine.scheduler_mut());
            Ok(())
        });
    }
}

impl HeldPages {
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let id = self.id;
        self.tell(move |scheduler| scheduler.release_hold(id));
    }
}
