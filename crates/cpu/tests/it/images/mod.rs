//! Models that take images, against what `tools/models/make_image_fixtures.py` recorded.

mod scheduling;

use std::fs;

use baton_conformance::{ImageFixture, Limits, Precision, check_image_reference, engine, greedy};
use baton_core::{Request, TokenId};
use baton_model::{ImageSight, ImageTokens, Model};
use tokenizers::Tokenizer;

use crate::Cpu;

/// `text` has a marker for each image.
fn tokenize(fixture: &ImageFixture, text: &str, images: &[[u32; 3]]) -> Vec<TokenId> {
    let mut parts = text.split(fixture.processor.marker());
    let mut text = parts.next().unwrap().to_owned();
    for (&[width, height, _], part) in images.iter().zip(parts) {
        text += &(fixture.processor.expand(width, height).unwrap() + part);
    }
    let tokenizer: Tokenizer = fixture.model.text.tokenizer.parse().unwrap();
    tokenizer.encode(text, false).unwrap().get_ids().into()
}

fn ask(fixture: &ImageFixture, text: &str, images: &[[u32; 3]], max_tokens: u32) -> Request {
    fixture.request(&tokenize(fixture, text, images), images, max_tokens)
}

fn check_reference(fixture: ImageFixture) {
    for case in &fixture.cases {
        let prompt = tokenize(&fixture, &case.text, &case.images);
        assert_eq!(prompt, case.prompt, "{} {:?}", fixture.name, case.images);
    }
    check_image_reference(&Cpu::default(), &fixture);
}

#[test]
fn every_family_agrees_with_transformers() {
    ImageFixture::all_tiny().for_each(check_reference);
}

#[test]
fn smolvlm_agrees_with_transformers() {
    let folder = baton_hub::locate("HuggingFaceTB/SmolVLM-256M-Instruct", None).unwrap();
    let mut fixture = ImageFixture::checkpoint("smolvlm-256m", &folder);
    // A tile takes seconds, and the first case has the fewest.
    fixture.cases.truncate(if cfg!(feature = "large-models") { usize::MAX } else { 1 });
    check_reference(fixture);
}

#[test]
fn the_references_notice_wrong_positions_and_wrong_attention() {
    let check = |name, spoil: fn(&mut ImageTokens)| {
        let mut fixture = ImageFixture::tiny(name);
        spoil(&mut fixture.model.vision.as_mut().unwrap().tokens);
        let error = fixture.measure(&Cpu::default());
        assert!(error.max > fixture.bar(Precision::Float32).max, "{name}: {error:?}");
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
        let (fixture, folder) = (ImageFixture::tiny(name), tempfile::tempdir().unwrap());
        for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        {
            fs::copy(fixture.folder.join(file), folder.path().join(file)).unwrap();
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
        let refusal = without.complete(vec![fixture.request(&case.prompt, &case.images, 1)]);
        assert!(refusal.unwrap_err().to_string().contains("takes no images"));
    }
}
