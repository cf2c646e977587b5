//! Detokenizing and stop strings: token by token, they give what the whole text gives.

use std::sync::{Arc, LazyLock};

use arbitrary::{Result, Unstructured};
use baton_text::{Detokenizer, StopStrings, Tokenizer};
use serde_json::Value;

use crate::draw;

/// One of each kind that has a decoder of its own.
static TOKENIZERS: LazyLock<Vec<Arc<Tokenizer>>> = LazyLock::new(|| {
    let reference = include_str!("../../text/tests/reference.json");
    let reference: Value = serde_json::from_str(reference).unwrap();
    let load = |recorded: &Value| {
        let file = recorded["file"].to_string();
        Tokenizer::from_files(|name| (name == "tokenizer.json").then_some(file.as_bytes()))
    };
    let recorded = reference["tokenizers"].as_object().unwrap().values();
    recorded.map(|recorded| Arc::new(load(recorded).unwrap())).collect()
});

pub fn check(input: &mut Unstructured<'_>) -> Result<()> {
    let tokenizer = input.choose(&TOKENIZERS)?;
    let skips_special = input.arbitrary()?;
    let runs = draw::list(input, 8, |input| {
        if input.arbitrary()? {
            return draw::list(input, 4, |it| it.int_in_range(0..=tokenizer.vocab_size() as u32));
        }
        let text = draw::text(input, 3, &["the", " ", "é", "🦀", "日", "</s>"])?;
        Ok(tokenizer.encode(&text, false).unwrap_or_default())
    });
    let ids = runs?.concat();
    let stream = |prompt: &[u32], answer: &[u32]| -> Vec<String> {
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), prompt, skips_special);
        let mut pieces = Vec::new();
        answer.iter().for_each(|&id| detokenizer.push(id, pieces.push_mut(String::new())));
        pieces
    };

    let (whole, pieces) = (tokenizer.decode(&ids, skips_special), stream(&[], &ids));
    let lost = whole.strip_prefix(&pieces.concat());
    assert!(matches!(lost, Some("" | "\u{fffd}")), "{ids:?} lose {lost:?}");
    let cut = input.int_in_range(0..=ids.len())?;
    assert_eq!(stream(&ids[..cut], &ids[cut..]), pieces[cut..], "{ids:?} after {cut}");
    check_stops(input, &pieces)
}

fn check_stops(input: &mut Unstructured<'_>, pieces: &[String]) -> Result<()> {
    let text = pieces.concat();
    // A part of the text, which may go on differently.
    let mut stops = draw::list(input, 4, |input| {
        let part = text.chars().skip(input.int_in_range(0..=text.len())?);
        let part: String = part.take(input.int_in_range(1..=6)?).collect();
        Ok(part + &draw::text(input, 1, &["", " ", "🦀"])?)
    })?;
    stops.retain(|stop| !stop.is_empty());
    let includes_stop: bool = input.arbitrary()?;

    let first = (0..=text.len()).filter_map(|end| text.get(..end)).find_map(|head| {
        let ending = stops.iter().filter(|stop| head.ends_with(*stop));
        Some((head, ending.max_by_key(|stop| stop.len())?.as_str()))
    });
    let want = match first {
        Some((head, stop)) if !includes_stop => &head[..head.len() - stop.len()],
        Some((head, _)) => head,
        None => &text,
    };

    let mut filter = StopStrings::new(&stops, includes_stop).unwrap();
    let (mut released, mut fed) = (String::new(), 0);
    for piece in pieces {
        if let Some(stop) = filter.push(piece, &mut released) {
            assert_eq!((&*released, Some(stop)), (want, first.map(|it| it.1)), "{stops:?}");
            return Ok(());
        }
        fed += piece.len();
        let held = &text[released.len()..fed];
        assert!(held.is_empty() || stops.iter().any(|stop| stop.starts_with(held)), "{held:?}");
    }
    filter.finish(&mut released);
    assert_eq!((&*released, first), (want, None), "{stops:?}");
    Ok(())
}
