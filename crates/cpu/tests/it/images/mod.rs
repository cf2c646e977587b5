//! Models that take images, against what `tools/models/make_image_fixtures.py` recorded.

mod scheduling;

use std::{
    fs,
    path::{Path, PathBuf},
};

use baton_conformance::{Limits, engine, greedy};
use baton_core::{Image, Request, TokenId};
use baton_model::{ImageProcessor, ImageSight, ImageTokens, Model};
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::Cpu;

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
const LOGPROB_ERROR_MAX: f32 = 0.001;

struct Fixture {
    name: &'static str,
    model: Model,
    processor: ImageProcessor,
    tokenizer: Tokenizer,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    /// A width, a height and a seed for each.
    images: Vec<[u32; 3]>,
    /// With a marker for each image.
    text: String,
    prompt: Vec<TokenId>,
    /// The likeliest tokens at each step of a greedy answer.
    steps: Vec<Vec<(TokenId, f32)>>,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images")
}

impl Fixture {
    fn tiny(name: &'static str) -> Self {
        Self::open(name, &root().join(name))
    }

    fn open(name: &'static str, folder: &Path) -> Self {
        let model = Model::open(folder).unwrap();
        let reference = fs::read_to_string(root().join(format!("{name}.json"))).unwrap();
        Self {
            name,
            processor: model.image_processor().expect(name),
            tokenizer: model.text.tokenizer.parse().unwrap(),
            cases: serde_json::from_str(&reference).unwrap(),
            model,
        }
    }

    /// Ramps under a checkerboard, as in the script.
    fn image(&self, [width, height, seed]: [u32; 3]) -> Image {
        let byte = |index: u32| {
            let (y, x, channel) = (index / 3 / width, index / 3 % width, index % 3);
            let across = x * 200 / width * (channel + seed);
            let ramp = (across + y * 200 / height * (3 - channel) + 40 * seed) % 384;
            (ramp.abs_diff(192) + 63 * ((x * 5 / width + y * 3 / height + channel) % 2)) as u8
        };
        let rgb = Vec::from_iter((0..width * height * 3).map(byte));
        let tiles = Some(self.processor.tiles(width, height, &rgb).unwrap());
        Image { tiles, ..self.processor.image(rgb.into(), width, height) }
    }

    /// `text` has a marker for each image.
    fn request(&self, text: &str, images: &[[u32; 3]], max_tokens: u32) -> Request {
        let mut parts = text.split(self.processor.marker());
        let mut text = parts.next().unwrap().to_owned();
        for (&[width, height, _], part) in images.iter().zip(parts) {
            text += &(self.processor.expand(width, height).unwrap() + part);
        }
        let mut request = greedy(self.tokenizer.encode(text, false).unwrap().get_ids(), max_tokens);
        request.images = images.iter().map(|&image| self.image(image)).collect();
        self.processor.place(&request.tokens, &mut request.images).unwrap();
        request
    }

    /// Each step is a request of its own, so that a near tie cannot lead the answer astray. Returns
    /// the largest error of a log-probability.
    fn measure(&self, case: &Case) -> f32 {
        let mut request = self.request(&case.text, &case.images, 0);
        assert_eq!(request.tokens, case.prompt, "{} {:?}", self.name, case.images);
        request.sampling.logprobs = Some(10);
        let limits = Limits { prefix_caching: true, ..Limits::new(1, 512, 2048) };
        let (mut engine, mut worst) = (engine(&Cpu::default(), &self.model, limits), 0_f32);
        for (likeliest, max_tokens) in case.steps.iter().zip(1..) {
            request.max_tokens = Some(max_tokens);
            let answer = engine.complete(vec![request.clone()]).unwrap().remove(0);
            let top = &answer.tokens[0].logprobs.as_ref().unwrap().top;
            for (token, want) in likeliest {
                let got = top.iter().find(|(id, _)| id == token).map_or(f32::MIN, |x| x.1);
                worst = worst.max((got - want).abs());
            }
            request.tokens.push(likeliest[0].0);
        }
        worst
    }

    fn check_reference(&self, cases: usize) {
        for case in self.cases.iter().take(cases) {
            let error = self.measure(case);
            println!("{} {:?}: {} tokens, {error}", self.name, case.images, case.prompt.len());
            assert!(error < LOGPROB_ERROR_MAX, "{} {:?}: {error}", self.name, case.images);
        }
    }
}

#[test]
fn every_family_agrees_with_transformers() {
    TINY_MODELS.into_iter().for_each(|name| Fixture::tiny(name).check_reference(usize::MAX));
}

#[test]
fn smolvlm_agrees_with_transformers() {
    let folder = baton_hub::locate("HuggingFaceTB/SmolVLM-256M-Instruct", None).unwrap();
    // A tile takes seconds, and the first case has the fewest.
    let cases = if cfg!(feature = "large-models") { usize::MAX } else { 1 };
    Fixture::open("smolvlm-256m", &folder).check_reference(cases);
}

#[test]
fn the_references_notice_wrong_positions_and_wrong_attention() {
    let check = |name, spoil: fn(&mut ImageTokens)| {
        let mut fixture = Fixture::tiny(name);
        spoil(&mut fixture.model.vision.as_mut().unwrap().tokens);
        let error = fixture.cases.iter().map(|case| fixture.measure(case)).fold(0.0, f32::max);
        assert!(error > LOGPROB_ERROR_MAX, "{name}: {error}");
    };
    check("qwen3-vl", |tokens| tokens.mrope = None);
    check("qwen3.5", |tokens| tokens.mrope = None);
    check("gemma3", |tokens| tokens.sight = ImageSight::WindowLayers);
    check("gemma4", |tokens| tokens.sight = ImageSight::AllLayers);
    check("gemma4", |tokens| tokens.sight = ImageSight::Causal);
}

#[test]
fn without_a_usable_processor_a_folder_serves_the_same_text_under_the_same_fingerprint() {
    for (name, processor) in [("qwen3.5", None), ("gemma3", Some(r#"{"do_pan_and_scan": true}"#))] {
        let (fixture, folder) = (Fixture::tiny(name), tempfile::tempdir().unwrap());
        for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        {
            fs::copy(root().join(name).join(file), folder.path().join(file)).unwrap();
        }
        if let Some(settings) = processor {
            fs::write(folder.path().join("preprocessor_config.json"), settings).unwrap();
        }
        let plain = Model::open(folder.path()).unwrap();
        assert_eq!(
            (plain.image_processor(), plain.fingerprint()),
            (None, fixture.model.fingerprint())
        );
        let [mut with, mut without] = [&fixture.model, &plain]
            .map(|model| engine(&Cpu::default(), model, Limits::new(1, 128, 256)));
        let (case, text) = (&fixture.cases[0], vec![greedy(&[7; 50], 20)]);
        assert_eq!(with.complete(text.clone()).unwrap(), without.complete(text).unwrap());
        let refusal = without.complete(vec![fixture.request(&case.text, &case.images, 1)]);
        assert!(refusal.unwrap_err().to_string().contains("takes no images"));
    }
}
