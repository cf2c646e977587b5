//! Joins the jobs of a batch, runs them, and gives each its own rows of the results.

use baton_pt2::{Input, Lane, RunError, Tensor, Timings};
use bytes::Bytes;

use crate::batcher::Job;
use crate::binding::{Binding, Source};
use crate::config::{Settings, TensorSpec};

/// What a batch gave one of its jobs.
pub struct Share {
    /// In the order of the configuration.
    pub outputs: Vec<Tensor>,
    pub states: Vec<Tensor>,
    pub timings: Timings,
    /// The rows of all the batch's jobs.
    pub batch_size: usize,
}

/// Returns a share for each job.
pub fn run(
    lane: &mut Lane,
    settings: &Settings,
    binding: &Binding,
    jobs: &[Job],
) -> Result<Vec<Share>, RunError> {
    let batch = Batch::new(settings, jobs);
    let inputs = Vec::from_iter(binding.sources.iter().map(|&source| batch.join(source)));
    // The sizes of states were not known when the requests were checked.
    let shapes = Vec::from_iter(inputs.iter().map(|input| Some(&input.shape[..])));
    binding.check_sizes(settings, &shapes).map_err(RunError::Failed)?;
    let (results, timings) = lane.run(inputs, &binding.results)?;

    let batch_size = jobs.iter().map(|job| job.rows).sum();
    let share = |_| Share { outputs: Vec::new(), states: Vec::new(), timings, batch_size };
    let mut shares = Vec::from_iter(jobs.iter().map(share));
    let mut results = results.into_iter();
    for (spec, result) in settings.outputs.iter().zip(&mut results) {
        for (share, rows) in shares.iter_mut().zip(batch.split(spec, result)?) {
            share.outputs.push(rows);
        }
    }
    for (state, result) in settings.states.iter().zip(results) {
        for (share, row) in shares.iter_mut().zip(batch.split(&state.output, result)?) {
            // A copy, so that an idle sequence does not keep a whole batch in memory.
            share.states.push(Tensor { data: Bytes::copy_from_slice(&row.data), ..row });
        }
    }
    Ok(shares)
}

struct Batch<'a> {
    settings: &'a Settings,
    /// `None` stands for a row that no job takes, below one that a job must take.
    parts: Vec<Option<&'a Job>>,
    first: &'a Job,
    rows: usize,
}

impl<'a> Batch<'a> {
    fn new(settings: &'a Settings, jobs: &'a [Job]) -> Self {
        let (mut parts, mut rows) = (Vec::new(), 0);
        for job in jobs {
            let gap = job.row.map_or(0, |row| row - rows);
            parts.extend(vec![None; gap]);
            parts.push(Some(job));
            rows += gap + job.rows;
        }
        Self { settings, parts, first: &jobs[0], rows }
    }

    fn join(&self, source: Source) -> Input {
        let (mut shape, parts) = match source {
            Source::Input(index) => self.gather(|job| &job.inputs[index]),
            Source::State(index) => self.gather(|job| &job.states[index]),
            Source::Control(index) => {
                let control = &self.settings.controls[index];
                let sequences =
                    self.parts.iter().map(|job| job.and_then(|it| it.sequence.as_ref()));
                let values = sequences.map(|it| control.value(it).expect("the id was checked"));
                (vec![1; control.tensor.package_shape.len()], values.collect())
            }
        };
        if self.settings.max_batch_size.is_some() {
            shape[0] = self.rows;
        }
        Input { datatype: source.spec(self.settings).datatype(), shape, parts }
    }

    /// The first job's shape, and the bytes of each part.
    fn gather(&self, tensor: impl Fn(&Job) -> &Tensor) -> (Vec<usize>, Vec<Bytes>) {
        let first = tensor(self.first);
        let zeros = || vec![0; first.data.len()].into();
        let parts =
            self.parts.iter().map(|job| job.map_or_else(zeros, |it| tensor(it).data.clone()));
        (first.shape.clone(), parts.collect())
    }

    /// The rows of `result` for each job.
    fn split(&self, spec: &TensorSpec, result: Tensor) -> Result<Vec<Tensor>, RunError> {
        let Tensor { datatype, shape, mut data } = result;
        let is_batched = self.settings.max_batch_size.is_some();
        let fits =
            datatype == spec.datatype() && (!is_batched || shape.first() == Some(&self.rows));
        let Some(mut shape) = spec.to_client(&shape).filter(|_| fits) else {
            return Err(RunError::Failed(format!(
                "for {} rows the model returned {} as {datatype} {shape:?}, and its config.pbtxt \
                 says {} {:?}",
                self.rows,
                spec.name(),
                spec.datatype(),
                spec.package_shape
            )));
        };
        let row_bytes = data.len() / self.rows;
        let mut tensors = Vec::new();
        for part in &self.parts {
            let rows = part.map_or(1, |job| job.rows);
            let data = data.split_to(rows * row_bytes);
            if is_batched {
                shape[0] = rows;
            }
            tensors.extend(part.map(|_| Tensor { datatype, shape: shape.clone(), data }));
        }
        Ok(tensors)
    }
}
