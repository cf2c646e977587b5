//! The flags that say how many images a model takes.

use baton_engine::Engine;
use baton_gateway::REQUEST_IMAGES_MAX;
use baton_model::Model;
use baton_worker::ImageSettings;
use clap::Args;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Images")]
pub struct ImageArgs {
    /// Serve only the text of a model that takes images too
    #[arg(long)]
    language_model_only: bool,

    /// The most images in one request, as in {"image": 4} [default: 999]
    #[arg(long, value_name = "JSON", value_parser = image_limit)]
    limit_mm_per_prompt: Option<u32>,
}

impl ImageArgs {
    pub fn max_images(&self) -> u32 {
        match self.language_model_only {
            true => 0,
            false => self.limit_mm_per_prompt.unwrap_or(REQUEST_IMAGES_MAX),
        }
    }

    /// `None` if `engine` serves text only.
    pub fn settings(&self, model: &Model, engine: &Engine) -> Option<ImageSettings> {
        let processor = engine.info().images.and_then(|_| model.image_processor())?;
        Some(ImageSettings { processor, max_images: self.max_images() })
    }
}

/// The limits of other kinds of media change nothing. Earlier releases of vLLM had `image=4,video=0`.
fn image_limit(text: &str) -> Result<u32, &'static str> {
    let pair = |pair: &str| {
        let (kind, count) = pair.split_once('=')?;
        Some((kind.trim().to_owned(), count.parse().ok()?))
    };
    let limits: Option<Map<String, Value>> =
        serde_json::from_str(text).ok().or_else(|| text.split(',').map(pair).collect());
    let count = match limits.as_ref().map(|limits| limits.get("image")) {
        None => None,
        Some(None) => Some(u64::MAX),
        Some(Some(Value::Object(options))) => {
            options.get("count").map_or(Some(u64::MAX), Value::as_u64)
        }
        Some(Some(count)) => count.as_u64(),
    };
    let count =
        count.ok_or(r#"expected a JSON object such as {"image": 4}, quoted for the shell"#)?;
    Ok(count.min(REQUEST_IMAGES_MAX.into()) as u32)
}

#[cfg(test)]
mod tests {
    use crate::cli::tests::serve;

    #[test]
    fn the_limit_is_read_as_vllm_reads_it() {
        for (flags, want) in [
            ("", Some(999)),
            ("--language-model-only", Some(0)),
            (r#"--limit-mm-per-prompt {"image":4,"video":0}"#, Some(4)),
            (r#"--limit-mm-per-prompt {"image":{"count":2,"width":512}}"#, Some(2)),
            (r#"--limit-mm-per-prompt {"audio":0}"#, Some(999)),
            (r#"--limit-mm-per-prompt {"image":5000}"#, Some(999)),
            ("--limit-mm-per-prompt image=3,video=1", Some(3)),
            (r#"--limit-mm-per-prompt {"image":-1}"#, None),
            ("--limit-mm-per-prompt 4", None),
        ] {
            assert_eq!(serve(flags).ok().map(|it| it.model.images.max_images()), want, "{flags}");
        }
    }
}
