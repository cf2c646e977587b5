//! Each family's prompts, against those that `make_image_fixtures.py` recorded from transformers.

use std::fs;
use std::io::Cursor;

use baton_tests::Server;
use baton_tests::http::CHAT;
use baton_tests::models::fixture;
use image::{ImageFormat, RgbImage};
use serde::Deserialize;
use serde_json::{Value, json};

use super::data_url;
use crate::ask;

#[derive(Deserialize)]
struct Case {
    /// A width, a height and a seed.
    images: Vec<[u32; 3]>,
    /// What the template made of one message.
    text: String,
    prompt: Vec<u32>,
}

impl Case {
    /// That message, with black images of the same sizes.
    fn content(&self, marker: &str) -> Value {
        let said = self.text.strip_prefix("<|im_start|>user\n").unwrap();
        let mut texts = said.split_once("<|im_end|>").unwrap().0.split(marker);
        let mut text = || json!({"type": "text", "text": texts.next().unwrap()});
        let mut parts = vec![text()];
        for &[width, height, _] in &self.images {
            let mut file = Cursor::new(Vec::new());
            RgbImage::new(width, height).write_to(&mut file, ImageFormat::Png).unwrap();
            let url = data_url(file.get_ref());
            parts.extend([json!({"type": "image_url", "image_url": {"url": url}}), text()]);
        }
        parts.into()
    }
}

#[tokio::test]
async fn prompts_are_those_of_transformers_and_are_answered() {
    let qwen = "<|vision_start|><|image_pad|><|vision_end|>";
    for (name, marker) in [
        ("smolvlm", "<image>"),
        ("qwen3-vl", qwen),
        ("qwen3.5", qwen),
        ("gemma3", "<start_of_image>"),
        ("gemma4", "<|image|>"),
    ] {
        let server = Server::serve(fixture(&format!("images/{name}")), "").await;
        let cases = fs::read(fixture(&format!("images/{name}.json"))).unwrap();
        for case in serde_json::from_slice::<Vec<Case>>(&cases).unwrap() {
            let body = ask(case.content(marker), json!({"max_tokens": 2}));
            let tokenized = server.http.call("/tokenize", &body).await;
            assert_eq!(tokenized["tokens"], json!(case.prompt), "{name} {:?}", case.images);
            let reply = server.http.call(CHAT, &body).await;
            assert_eq!(reply["usage"]["prompt_tokens"], case.prompt.len());
        }
    }
}
