//! Models that take images, with what `tools/models/make_image_fixtures.py` recorded for them.

mod invariance;

use std::{
    fs,
    path::{Path, PathBuf},
};

use baton_core::{Image, ImageFeatures, Request, TokenId};
use baton_engine::{EncodingSignals, Executor};
use baton_model::{ImageProcessor, Model};
use serde::Deserialize;

pub use self::invariance::{
    check_image_invariance, check_image_shards, check_text_ignores_the_tower,
};
use crate::{
    Backend, Limits, Precision, engine, executor,
    fixture::{read_reference, root, shape_paths},
    greedy,
    reference::{BF16_ERROR_RATIO_MAX, FLOAT32_ERROR_MAX},
};

const TINY_MODELS: [&str; 8] = [
    "smolvlm",
    "qwen3-vl",
    "qwen3-vl-moe",
    "qwen3.5",
    "gemma3",
    "gemma4",
    "gemma4-small",
    "gemma4-unified",
];
const CONTEXT: u32 = 512;

pub struct ImageFixture {
    pub name: String,
    pub folder: PathBuf,
    pub model: Model,
    pub processor: ImageProcessor,
    pub cases: Vec<ImageCase>,
}

#[derive(Deserialize)]
pub struct ImageCase {
    /// A width, a height and a seed for each.
    pub images: Vec<[u32; 3]>,
    /// With a marker for each image.
    pub text: String,
    pub prompt: Vec<TokenId>,
    /// The likeliest tokens at each step of a greedy answer.
    steps: Vec<Vec<(TokenId, f32)>>,
    /// How far `transformers` in bf16 is from itself in float32.
    bf16: Option<Bf16Errors>,
}

#[derive(Clone, Copy, Deserialize)]
struct Bf16Errors {
    logprobs: LogprobErrors,
    /// Of the placeholders' embeddings, as a share of their norm.
    embeddings: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct LogprobErrors {
    pub mean: f64,
    pub max: f64,
}

impl LogprobErrors {
    /// Of parts that each have as many log-probabilities.
    fn of_all(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts = Vec::from_iter(parts);
        let mean = parts.iter().map(|part| part.mean).sum::<f64>() / parts.len() as f64;
        Self { mean, max: parts.iter().map(|part| part.max).fold(0.0, f64::max) }
    }
}

impl ImageFixture {
    pub fn tiny(name: &str) -> Self {
        Self::checkpoint(name, &root().join("images").join(name))
    }

    /// One for each family, and for each of Gemma 4's kinds.
    pub fn all_tiny() -> impl Iterator<Item = Self> {
        TINY_MODELS.into_iter().map(Self::tiny)
    }

    /// A model from elsewhere, whose reference is among the fixtures.
    pub fn checkpoint(name: &str, folder: &Path) -> Self {
        Self::open(name, folder, &root().join(format!("images/{name}.json")))
    }

    /// A published tower before a few layers of its decoder, as in [`Fixture::shape`](crate::Fixture::shape).
    pub fn shape(name: &str) -> Self {
        let (folder, reference) = shape_paths(name);
        Self::open(name, &folder, &reference)
    }

    fn open(name: &str, folder: &Path, reference: &Path) -> Self {
        let model = Model::open(folder).unwrap_or_else(|error| panic!("{error}"));
        let (processor, cases) = (model.image_processor().expect(name), read_reference(reference));
        Self { name: name.into(), folder: folder.into(), model, processor, cases }
    }

    /// Ramps under a checkerboard, as in the script.
    pub fn image(&self, [width, height, seed]: [u32; 3]) -> Image {
        let byte = |index: u32| {
            let (y, x, channel) = (index / 3 / width, index / 3 % width, index % 3);
            let across = x * 200 / width * (channel + seed);
            let ramp = (across + y * 200 / height * (3 - channel) + 40 * seed) % 384;
            (ramp.abs_diff(192) + 63 * ((x * 5 / width + y * 3 / height + channel) % 2)) as u8
        };
        let rgb = Vec::from_iter((0..width * height * 3).map(byte));
        let tiles = Some(self.processor.tiles(width, height, &rgb).expect("the size is valid"));
        Image { tiles, ..self.processor.image(rgb.into(), width, height) }
    }

    /// `prompt` has the placeholders of the `images`.
    pub fn request(&self, prompt: &[TokenId], images: &[[u32; 3]], max_tokens: u32) -> Request {
        let mut request = greedy(prompt, max_tokens);
        request.images = images.iter().map(|&image| self.image(image)).collect();
        self.processor.place(prompt, &mut request.images).expect("the placeholders are right");
        request
    }

    /// Each step is a request of its own, so that a near tie cannot lead the answer astray.
    pub fn measure(&self, backend: &impl Backend) -> LogprobErrors {
        let limits = Limits { prefix_caching: true, ..Limits::new(1, 512, self.context()) };
        let (mut engine, mut errors) = (engine(backend, &self.model, limits), Vec::new());
        for case in &self.cases {
            let mut request = self.request(&case.prompt, &case.images, 0);
            request.sampling.logprobs = Some(20);
            for (likeliest, max_tokens) in case.steps.iter().zip(1..) {
                request.max_tokens = Some(max_tokens);
                let answer = engine.complete(vec![request.clone()]).expect("answering").remove(0);
                let top = &answer.tokens[0].logprobs.as_ref().expect("they were asked for").top;
                for (token, want) in likeliest {
                    let got = top.iter().find(|(id, _)| id == token).map_or(f32::MIN, |x| x.1);
                    errors.push(f64::from(got - want).abs());
                }
                request.tokens.push(likeliest[0].0);
            }
        }
        LogprobErrors::of_all(
            errors.into_iter().map(|error| LogprobErrors { mean: error, max: error }),
        )
    }

    /// Of each case's placeholders. Their bits must not depend on what the tower encoded before.
    pub fn embeddings(&self, backend: &impl Backend) -> Vec<Vec<f32>> {
        let limits = Limits { graphs: false, ..Limits::new(1, 512, self.context()) };
        let executor = executor(backend, &self.model, limits);
        let tower = executor.image_encoder().expect("the executor takes images");
        let planes = self.model.vision.as_ref().map_or(1, |vision| vision.tokens.planes);
        let encode = |&image: &[u32; 3]| -> Vec<f32> {
            let tiles = self.image(image).tiles.expect("it has tiles");
            let features = tower.encode(&tiles, &EncodingSignals::default()).expect("encoding");
            let values = match features.expect("nothing cancels it") {
                ImageFeatures::F32(values) => values.to_vec(),
                ImageFeatures::Bf16(bits) => {
                    bits.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)).collect()
                }
            };
            let rows = values.chunks(self.model.decoder.hidden_size);
            Vec::from_iter(rows.skip(planes - 1).step_by(planes)).concat()
        };
        let of_case = |case: &ImageCase| Vec::from_iter(case.images.iter().map(encode)).concat();
        let all = Vec::from_iter(self.cases.iter().map(of_case));
        let again = self.cases.iter().rev().map(of_case);
        assert!(again.eq(all.iter().rev().cloned()), "{}: other bits the second time", self.name);
        all
    }

    /// Those that `transformers` computed in float32 for a [shape](Self::shape).
    pub fn recorded_embeddings(&self) -> Vec<Vec<f32>> {
        let read = |index| {
            let bytes = fs::read(self.folder.join(format!("embeddings-{index}.f32")));
            bytes
                .expect("a shape has them")
                .as_chunks()
                .0
                .iter()
                .map(|&x| f32::from_le_bytes(x))
                .collect()
        };
        (0..self.cases.len()).map(read).collect()
    }

    /// The worst that `precision` allows.
    pub fn bar(&self, precision: Precision) -> LogprobErrors {
        if precision == Precision::Float32 {
            return LogprobErrors { mean: FLOAT32_ERROR_MAX, max: FLOAT32_ERROR_MAX };
        }
        let LogprobErrors { mean, max } =
            LogprobErrors::of_all(self.cases.iter().map(|case| case.bf16().logprobs));
        LogprobErrors { mean: mean * BF16_ERROR_RATIO_MAX, max: max * BF16_ERROR_RATIO_MAX }
    }

    fn context(&self) -> u32 {
        let longest = self.cases.iter().map(|case| case.prompt.len() as u32).max();
        (longest.expect("a reference has cases") + 64).next_multiple_of(CONTEXT)
    }
}

impl ImageCase {
    fn bf16(&self) -> Bf16Errors {
        self.bf16.expect("the reference was also computed in bf16")
    }
}

/// Holds the log-probabilities after images to the bar of the backend's precision.
pub fn check_image_reference(backend: &impl Backend, fixture: &ImageFixture) {
    let (got, bar) = (fixture.measure(backend), fixture.bar(backend.precision()));
    println!("{}: {got:.4?}, and the bar is {bar:.4?}", fixture.name);
    assert!(got.mean <= bar.mean && got.max <= bar.max, "{}: {got:?} misses {bar:?}", fixture.name);
}

/// Holds the tower to the bar of bf16. `exact` has each case's [embeddings](ImageFixture::embeddings) in float32.
pub fn check_tower_reference(backend: &impl Backend, fixture: &ImageFixture, exact: &[Vec<f32>]) {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt()
    };
    for ((case, got), want) in fixture.cases.iter().zip(fixture.embeddings(backend)).zip(exact) {
        let (label, bf16) = (format!("{} {:?}", fixture.name, case.images), case.bf16().embeddings);
        assert_eq!(got.len(), want.len(), "{label}");
        let differences = &mut got.iter().zip(want).map(|(a, b)| a - b);
        let error = norm(differences) / norm(&mut want.iter().copied());
        println!("{label}: off by {error:.5}, and transformers in bf16 by {bf16:.5}");
        assert!(error <= BF16_ERROR_RATIO_MAX * bf16, "{label}: {error}");
    }
}
