//! Counts of tokens against `transformers`', and prompts and images that do not fit.

use baton_vision::{Filter, ImageProcessor, Layout, Markers};
use serde_json::Value;

const SMOLVLM: (Layout, u32) = (Layout::Tiled { longest_edge: 2048, tile: 512, split: true }, 64);
const QWEN: (Layout, u32) = (Layout::Native { min_pixels: 1 << 16, max_pixels: 1 << 24 }, 32);
const GEMMA4: (Layout, u32) = (Layout::Budget { tokens: 280 }, 48);

fn processor((layout, token_side): (Layout, u32)) -> ImageProcessor {
    let [template, placeholder, before, after] = ["<image>", "#", "<", ">"].map(String::from);
    let markers = Markers { template, placeholder, before, after };
    ImageProcessor {
        layout,
        filter: Filter::Bicubic,
        token_side,
        token_id: 7,
        markers,
        tower: "a".into(),
    }
}

#[test]
fn counts_of_tokens_are_those_of_transformers() {
    let rows: Vec<Value> =
        serde_json::from_str(include_str!("../../../tests/fixtures/images/sizes.json")).unwrap();
    for (name, settings) in [("smolvlm", SMOLVLM), ("qwen", QWEN), ("gemma4", GEMMA4)] {
        let processor = processor(settings);
        for row in &rows {
            let [width, height] = [0, 1].map(|side| row["size"][side].as_u64().unwrap() as u32);
            assert_eq!(processor.num_tokens(width, height).unwrap(), row[name], "{name} {row}");
            assert_eq!(processor.expand(width, height).unwrap().matches('#').count(), row[name]);
        }
    }
}

#[test]
fn the_thinnest_images_get_the_tiles_that_were_counted() {
    for processor in [SMOLVLM, GEMMA4].map(processor) {
        for [width, height] in [[1, 1], [1, 100_000], [100_000, 1]] {
            let tiles =
                processor.tiles(width, height, &vec![9; (width * height * 3) as usize]).unwrap();
            assert!(tiles.iter().all(|tile| tile.rgb.iter().all(|&byte| byte == 9)));
            let pixels: u32 = tiles.iter().map(|tile| tile.width * tile.height).sum();
            assert_eq!(
                Ok(pixels / processor.token_side.pow(2)),
                processor.num_tokens(width, height)
            );
        }
    }
}

#[test]
fn a_size_that_the_model_cannot_take_is_refused() {
    let qwen = processor(QWEN);
    assert!(qwen.num_tokens(201, 1).unwrap_err().problem.contains("200 times"));
    assert!(qwen.num_tokens(0, 5).unwrap_err().problem.contains("no pixels"));
    assert!(qwen.tiles(2, 2, &[0; 11]).is_err());
}

#[test]
fn images_take_the_placeholders_of_a_prompt_in_order() {
    let processor = processor((Layout::Fixed { side: 2 }, 1));
    let place = |prompt: &[u32]| {
        let mut images = [(); 2].map(|()| processor.image([0].into(), 5, 5));
        processor.place(prompt, &mut images).map(|()| images.map(|image| image.span))
    };
    assert_eq!(place(&[1, 7, 7, 7, 7, 2, 7, 7, 7, 7]), Ok([1..5, 6..10]));
    assert!(place(&[7; 9]).unwrap_err().problem.contains("has 9 image placeholders"));
    assert!(place(&[7, 7, 1, 7, 7, 7, 7, 7, 7]).unwrap_err().problem.contains("other tokens"));
}

#[test]
fn a_digest_names_the_file_and_the_tower() {
    let first = processor(QWEN);
    let second = ImageProcessor { tower: "b".into(), ..first.clone() };
    let sent = ImageProcessor::from_json(&first.to_json()).unwrap();
    let digest = |processor: &ImageProcessor, byte| processor.image([byte].into(), 1, 1).digest;
    assert_eq!(digest(&first, 0), digest(&sent, 0));
    assert_ne!(digest(&first, 0), digest(&first, 1));
    assert_ne!(digest(&first, 0), digest(&second, 0));
}
