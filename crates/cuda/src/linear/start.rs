//! Brings a model's matrices and matmuls to the point where a step can use them.

use std::{sync::Arc, thread};

use super::{Gemm, Problem, Uploads, Use};
use crate::{
    error::Result,
    runtime::{Ledger, Loader, Stream},
};

/// Copies the weights while the kernels compile, and then gives each matmul its method. New weights
/// keep the methods of the first.
pub fn start(
    loader: &Loader,
    stream: &Stream,
    uploads: Uploads,
    uses: &[Use],
    deterministic: bool,
) -> Result<Arc<Gemm>> {
    let need = |&Use { ref w, output, rows_max, is_grouped, has_copy }: &Use| {
        let flags = [w.column_order.is_some(), is_grouped, has_copy];
        (Problem::new(rows_max, w, output), w.experts, flags)
    };
    let mut unfilled = Some(uploads);
    let gemm = Ledger::once(format!("{:?}", Vec::from_iter(uses.iter().map(need))), || {
        let uploads = unfilled.take().expect("it is called once");
        let sizes = uploads
            .sizes()
            .into_iter()
            .map(|(name, bytes)| format!("{} MiB in {name}", bytes.div_ceil(1 << 20)));
        tracing::info!("the weights take {} on the GPU", sizes.collect::<Vec<_>>().join(", "));
        let mut gemm = thread::scope(|scope| {
            let loading = scope.spawn(|| Gemm::new(loader, uses));
            uploads.fill(loader)?;
            loading.join().expect("loading kernels does not panic")
        })?;
        gemm.choose_methods(stream, uses, deterministic).map(|()| gemm)
    })?;
    unfilled.map_or(Ok(()), |uploads| uploads.fill(loader)).map(|()| gemm)
}
