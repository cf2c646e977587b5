//! What lets a vLLM launch line carry over: its spellings, and its flags that Baton has no use for.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

const SHORT_FORMS: [(&str, &str); 5] = [
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-ep", "--enable-expert-parallel"),
    ("-q", "--quantization"),
];

/// What is done with a flag.
#[derive(Clone, Copy)]
enum Rule {
    /// A switch that asks for what Baton does anyway, or that has no bearing on it.
    Switch,
    /// The same, with a value.
    AnyValue,
    /// Other values are refused with the advice.
    Only(&'static [&'static str], &'static str),
    /// A switch that is refused with the advice.
    Refused(&'static str),
}

use Rule::{AnyValue, Only, Refused, Switch};

const ONE_DEVICE: &str = "a model runs on one device; start a worker on each GPU behind a gateway, \
     or share out experts with --data-parallel-size and --enable-expert-parallel";
const OWN_TOKENIZER: &str = "the model's own tokenizer.json is used; put the file in its folder";
const NO_LORA: &str = "there is no LoRA; merge the adapter into the weights and serve those";
const USE_OVERRIDES: &str = "set that key of config.json with --hf-overrides";
const ALL_OF_AN_ORIGIN: &str = "a page of the --allowed-origins may use every method and header";
const ONLY_TEXT: &str = "only text generation is served";

const FLAGS: &[(&str, Rule)] = &[
    ("trust-remote-code", Switch),
    ("no-trust-remote-code", Switch),
    ("enable-auto-tool-choice", Switch),
    ("enable-chunked-prefill", Switch),
    ("enable-prompt-tokens-details", Switch),
    ("enable-request-id-headers", Switch),
    ("enable-reasoning", Switch),
    ("async-scheduling", Switch),
    ("no-enforce-eager", Switch),
    ("language-model-only", Switch),
    ("disable-custom-all-reduce", Switch),
    ("disable-log-requests", Switch),
    ("no-enable-log-requests", Switch),
    ("disable-log-stats", Switch),
    ("disable-uvicorn-access-log", Switch),
    ("enable-ssl-refresh", Switch),
    ("uvicorn-log-level", AnyValue),
    ("max-log-len", AnyValue),
    ("seed", AnyValue),
    ("swap-space", AnyValue),
    ("block-size", AnyValue),
    ("scheduling-policy", AnyValue),
    ("api-server-count", AnyValue),
    ("distributed-executor-backend", AnyValue),
    ("attention-backend", AnyValue),
    ("compilation-config", AnyValue),
    ("max-seq-len-to-capture", AnyValue),
    ("guided-decoding-backend", AnyValue),
    ("limit-mm-per-prompt", AnyValue),
    ("tensor-parallel-size", Only(&["1"], ONE_DEVICE)),
    ("pipeline-parallel-size", Only(&["1"], ONE_DEVICE)),
    ("cpu-offload-gb", Only(&["0"], "the weights have to fit on the device")),
    ("load-format", Only(&["auto", "safetensors", "hf"], "weights are read from safetensors")),
    ("config-format", Only(&["auto", "hf"], "the model's config.json is used")),
    ("tokenizer-mode", Only(&["auto", "hf", "slow"], OWN_TOKENIZER)),
    ("tokenizer", Only(&[], OWN_TOKENIZER)),
    ("task", Only(&["auto", "generate"], ONLY_TEXT)),
    ("runner", Only(&["auto", "generate"], ONLY_TEXT)),
    ("max-logprobs", Only(&["20"], "a request gets at most 20 alternatives")),
    ("chat-template-content-format", Only(&["auto", "string"], "templates get content as text")),
    ("allowed-methods", Only(&[r#"["*"]"#], ALL_OF_AN_ORIGIN)),
    ("allowed-headers", Only(&[r#"["*"]"#], ALL_OF_AN_ORIGIN)),
    ("allow-credentials", Refused("no cookie is read; let the page send its key in a header")),
    ("download-dir", Only(&[], "set HF_HUB_CACHE to that folder")),
    ("hf-token", Only(&[], "set HF_TOKEN")),
    ("config", Only(&[], "give the settings as flags or as BATON_* variables")),
    ("rope-scaling", Only(&[], USE_OVERRIDES)),
    ("rope-theta", Only(&[], USE_OVERRIDES)),
    ("tool-parser-plugin", Only(&[], "choose a built-in --tool-call-parser")),
    ("lora-modules", Only(&[], NO_LORA)),
    ("enable-lora", Refused(NO_LORA)),
    ("enable-log-requests", Refused("use --log-level debug")),
    ("no-enable-chunked-prefill", Refused("raise --max-num-batched-tokens to the context")),
];

/// The flags of [`FLAGS`] that were given and accepted.
#[derive(Debug)]
pub struct VllmArgs(Vec<&'static str>);

impl VllmArgs {
    pub fn report(&self) {
        if !self.0.is_empty() {
            tracing::info!("these flags of vLLM change nothing here: --{}", self.0.join(" --"));
        }
    }
}

impl Args for VllmArgs {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(|&(name, rule)| argument(name, rule)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for VllmArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |&(name, rule): &(&'static str, Rule)| {
            let value = matches.get_one::<String>(&name.replace('-', "_"))?;
            Some(check(name, rule, value).map(|()| name))
        };
        let accepted = FLAGS.iter().filter_map(given).collect::<Result<_, _>>();
        accepted.map(Self).map_err(|message| clap::Error::raw(ErrorKind::InvalidValue, message))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

fn argument(name: &'static str, rule: Rule) -> Arg {
    let valued = Arg::new(name.replace('-', "_")).long(name).value_name("VALUE").hide(true);
    match rule {
        AnyValue | Only(..) => valued,
        Switch | Refused(_) => {
            valued.num_args(0..=1).require_equals(true).default_missing_value("true")
        }
    }
}

/// A refusal does not repeat the value, which may be a secret.
fn check(name: &str, rule: Rule, value: &str) -> Result<(), String> {
    match rule {
        Switch | AnyValue => Ok(()),
        Refused(_) if value == "false" => Ok(()),
        Only(harmless, _) if harmless.contains(&value) => Ok(()),
        Only([], advice) | Refused(advice) => Err(format!("--{name} is not supported: {advice}\n")),
        Only(harmless, advice) => {
            Err(format!("--{name} can only be {}: {advice}\n", harmless.join(" or ")))
        }
    }
}

/// The words of a `serve` or `worker` line in Baton's spelling. vLLM also takes underscores in a
/// flag, short forms of several letters, and the model as `--model`.
pub fn respell(words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words: Vec<_> = words.into_iter().collect();
    if !words.get(1).is_some_and(|command| command == "serve" || command == "worker") {
        return words;
    }
    let flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
    for word in &mut words[2..flags] {
        let Some(text) = word.to_str().filter(|text| text.starts_with('-')) else { continue };
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let long = SHORT_FORMS.iter().find(|(short, _)| *short == flag).map_or(flag, |it| it.1);
        *word = (long.replace('_', "-") + value).into();
    }
    // First, the model cannot be taken for another served name.
    if let Some(at) = words[..flags].windows(2).position(|pair| pair[0] == "--model") {
        words.remove(at);
        words[2..=at].rotate_right(1);
    } else if let Some((at, model)) = words[..flags]
        .iter()
        .enumerate()
        .find_map(|(at, word)| Some((at, OsString::from(word.to_str()?.strip_prefix("--model=")?))))
    {
        words.remove(at);
        words.insert(2, model);
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::tests::serve;

    #[test]
    fn vllms_spellings_become_batons() {
        for (line, want) in [
            (
                "serve a_b --max_model_len=8_0 -tp 1",
                "serve a_b --max-model-len=8_0 --tensor-parallel-size 1",
            ),
            (
                "worker --served-model-name a b --model m -dp=2",
                "worker m --served-model-name a b --data-parallel-size=2",
            ),
            ("serve --port 1 --model=m", "serve m --port 1"),
            ("serve --model", "serve --model"),
            ("serve -- --a_b", "serve -- --a_b"),
            ("chat --model m", "chat --model m"),
        ] {
            let words = respell(["baton"].into_iter().chain(line.split(' ')).map(Into::into));
            assert_eq!(words[1..].join(" ".as_ref()), want);
        }
    }

    #[test]
    fn each_flag_is_accepted_or_refused_with_its_advice() {
        for &(name, rule) in FLAGS {
            let (accepted, refused) = match rule {
                Switch => (vec![""], None),
                AnyValue => (vec![" 7"], None),
                Only(_, advice) => (vec![], Some((" s3cret", advice))),
                Refused(advice) => (vec!["=false"], Some(("", advice))),
            };
            let harmless = if let Only(values, _) = rule { values } else { &[] };
            let harmless = harmless.iter().map(|value| format!(" {value}"));
            for value in accepted.into_iter().map(String::from).chain(harmless) {
                assert_eq!(serve(&format!("--{name}{value}")).unwrap().model.vllm.0, [name]);
            }
            if let Some((value, advice)) = refused {
                let message = serve(&format!("--{name}{value}")).unwrap_err().to_string();
                assert!(message.contains(name) && message.contains(advice), "{message}");
                assert!(!message.contains("s3cret"), "{message}");
            }
        }
    }

    #[test]
    fn the_manual_lists_every_flag() {
        let manual = include_str!("../../../docs/reference/flags.md");
        for (name, _) in FLAGS {
            assert!(manual.contains(&format!("`--{name}`")), "{name}");
        }
    }
}
