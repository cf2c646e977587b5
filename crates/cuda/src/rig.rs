//! What the GPU checks and the benchmark share: a device, noise, weights, and attention without a model.

pub mod latent;

use baton_core::{GroupId, Row, StepPlan, noise::Noise};
use baton_model::{
    self as model, ImageSight, ImageSlots, ImageTokens, PackedFormat, PackedWeight, Weight,
};
use half::bf16;

pub use crate::step::examples::{row, table};
use crate::{
    CudaOptions,
    error::Result,
    layers::attention::{AttentionKernel, HeadShape, Operands, Planner, Sinks},
    linear::{Fp8Use, Join, Matrix, Operand, Uploads, tile::Variant, tiled::Tiled},
    runtime::{Address, Buffer, Gpu, Loader, Scratch, Stream},
    step::{Encoder, Limits, Slots, StepWords},
};

pub struct Rig {
    pub stream: Stream,
    pub loader: Loader,
}

impl Rig {
    pub fn new(options: CudaOptions) -> Result<Self> {
        let gpu = Gpu::open(options.ordinal)?;
        Ok(Self { stream: Stream::new(&gpu)?, loader: options.loader(&gpu) })
    }

    /// With a matrix for each of the `experts`, in the format that suits them.
    pub fn upload(&self, experts: &[Vec<Weight>], join: Join, fp8: Fp8Use) -> Result<Matrix> {
        let linears = |parts: &Vec<Weight>| parts.iter().cloned().map(Into::into).collect();
        let linears: Vec<Vec<model::Linear>> = experts.iter().map(linears).collect();
        let all: Vec<_> = linears.iter().map(|parts| parts.iter().collect()).collect();
        let mut uploads = Uploads::default();
        let linear = uploads.experts(&self.stream, &all, 0..all.len(), join, fp8)?;
        uploads.fill(&self.loader).map(|()| linear.matrix)
    }

    pub fn tiles_of_every_width(&self, operand: Operand) -> Result<Tiled> {
        let mut tiled = Tiled::default();
        Variant::all(operand).for_each(|variant| tiled.request(&self.loader, variant));
        self.loader.load_all().map(|()| tiled)
    }
}

pub fn random_bytes(seed: u64, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Random codes, whose scales vary eightfold and make weights of about 0.05. With `order_seed`, the
/// columns are shuffled.
pub fn packed_noise(
    seed: u64,
    format: PackedFormat,
    [n, k]: [usize; 2],
    order_seed: Option<u64>,
) -> Weight {
    let (bits, groups) = (format.bits() as usize, n * k / format.group());
    let scale = |byte: u8| match format {
        PackedFormat::Int { .. } => (f32::from(byte) - 100.0) / 800.0 / (1 << bits) as f32,
        PackedFormat::Mxfp4 => 0.5f32.powi(5 + i32::from(byte % 4)),
        PackedFormat::Nvfp4 => f32::from(byte % 16) / if byte < 32 { 512.0 } else { 8.0 },
    };
    let scales = random_bytes(!seed, groups).into_iter().map(scale).map(bf16::from_f32).collect();
    let zero_points = matches!(format, PackedFormat::Int { symmetric: false, .. })
        .then(|| random_bytes(seed ^ 1 << 32, groups).iter().map(|x| x >> (8 - bits)).collect());
    let row_scale =
        if format == PackedFormat::Nvfp4 { 0.5f32.powi(5 + seed as i32 % 2) } else { 1.0 };
    let order = order_seed.map(|seed| {
        let (mut order, keys): (Vec<u32>, _) = ((0..k as u32).collect(), random_bytes(seed, k));
        order.sort_by_key(|&column| keys[column as usize]);
        order.into()
    });
    let codes = random_bytes(seed, n * k * bits / 8);
    Weight::Packed(PackedWeight::from_parts(
        format,
        [n, k],
        codes,
        scales,
        zero_points,
        row_scale,
        order,
    ))
}

/// Values around zero with a deviation of about `scale`.
pub fn noise(seed: u64, count: usize, scale: f32) -> Vec<bf16> {
    let (up, down) = (Noise::new(seed, 0), Noise::new(seed, 1));
    (0..count as u32)
        .map(|i| bf16::from_f32((up.gumbel(i) - down.gumbel(i)) * scale / 1.8))
        .collect()
}

/// The sink of a head in [`BareAttention`]. They run from too low to matter to heavier than 2,000
/// keys of noise together, and neighbours differ widely.
pub fn sink(head: usize) -> f32 {
    ((head + 2) * 11 % 67) as f32 / 5.0 - 2.0
}

pub struct BareAttention {
    kernel: AttentionKernel,
    slots: Slots,
    window: Option<u32>,
    sinks: Option<Sinks>,
    scale: f32,
    pub page_stride: usize,
    pub out_scale: f32,
    pub folds_apart: bool,
}

impl BareAttention {
    pub fn new(rig: &Rig, shape: HeadShape, window: Option<u32>, limits: &Limits) -> Result<Self> {
        let (Rig { loader, stream }, mut scratch) = (rig, Scratch::default());
        let planner = Planner::new(shape, window, loader.kernel_set, loader.gpu.multiprocessors);
        let encoder = Encoder::new(*limits, 1, vec![Box::new(planner)])?;
        // No token of a step is the placeholder, so images change only who sees whom.
        let (placeholder, sight) = (u32::MAX, ImageSight::AllLayers);
        let tokens =
            ImageTokens { placeholder, padding: 0, side: 1, planes: 1, sight, mrope: None };
        let encoder =
            encoder.with_images(shape.two_way.then(|| ImageSlots::new(tokens, 8, limits.slots)));
        let full_groups = usize::from(window.is_none());
        let sinks: Vec<_> = (0..shape.heads).map(sink).collect();
        let attention = Self {
            kernel: AttentionKernel::new(loader, &mut scratch, shape),
            slots: Slots::new(loader, stream, encoder.with_sharing(full_groups))?,
            window,
            sinks: shape.has_sinks.then(|| Sinks::new(stream, &sinks)).transpose()?,
            scale: (shape.head_dim as f32).powf(-0.5),
            page_stride: shape.page_bytes(),
            out_scale: 1.0,
            folds_apart: false,
        };
        scratch.allocate(stream)?;
        loader.load_all().map(|()| attention)
    }

    pub fn set_rows(&mut self, stream: &Stream, rows: Vec<Row>) -> Result<()> {
        self.set_plan(stream, &StepPlan { rows, ..StepPlan::default() })
    }

    pub fn set_plan(&mut self, stream: &Stream, plan: &StepPlan) -> Result<()> {
        begin_step(&mut self.slots, stream, plan)
    }

    pub fn run(
        &self,
        stream: &Stream,
        queries: &Buffer,
        pool: Address,
        out: &Buffer,
    ) -> Result<()> {
        let operands = Operands {
            step: self.slots.step(),
            list: Encoder::item_list(0, false),
            page_tables: self.slots.page_tables(GroupId(0)),
            table_pages: self.slots.table_pages(),
            queries: queries.address(),
            pool,
            page_stride: self.page_stride,
            first_fork_page: 0,
            out: out.address(),
            window: self.window,
            sinks: self.sinks.as_ref(),
            scale: self.scale,
            out_scale: self.out_scale,
            folds_apart: self.folds_apart,
        };
        self.kernel.run(stream, operands)
    }
}

/// Makes `plan` the step that the next kernels read.
fn begin_step(slots: &mut Slots, stream: &Stream, plan: &StepPlan) -> Result<()> {
    let mut words = StepWords::new(stream.gpu(), 0)?;
    slots.send(stream, plan, &[], &mut words)?;
    slots.begin_step(stream)?;
    stream.wait()
}
