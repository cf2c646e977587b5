use std::collections::HashSet;
use std::fs;

use clap::CommandFactory;
use tempfile::TempDir;

use super::table::{OBEYED, SHORT_FORMS};
use super::*;
use crate::cli::{self, Cli};

fn baton() -> Command {
    let mut baton = Cli::command();
    baton.build();
    baton
}

/// Words like `BATON_X=1` are variables, and `FILE` names a file that holds `yaml`.
fn with_line<T>(line: &str, yaml: &[u8], read: impl Fn(Vec<OsString>, Variables) -> T) -> T {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("config.yaml");
    fs::write(&file, yaml).unwrap();
    let line = format!("baton {}", line.replace("FILE", file.to_str().unwrap()));
    let (variables, words): (Vec<_>, Vec<_>) =
        line.split_whitespace().partition(|word| word.starts_with("BATON_"));
    let variable = |name: &str| {
        variables.iter().find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    read(words.into_iter().map(Into::into).collect(), &variable)
}

/// The line in Baton's words, then a `#` and what the log says, if it says anything.
fn translated(baton: &Command, line: &str, yaml: &[u8]) -> Result<String, String> {
    let line = with_line(line, yaml, |words, variable| translate(&words, baton, variable))?;
    let words = line.words[1..].iter().map(|word| word.to_str().unwrap());
    let words = Vec::from_iter(words.filter(|word| !word.starts_with("--config="))).join(" ");
    Ok(format!("{words} # {}", line.ignored).trim_end_matches(" # ").into())
}

fn read(line: &str, yaml: &str) -> Result<Cli, String> {
    with_line(line, yaml.as_bytes(), |words, variable| Cli::read(words, variable))
        .map_err(|error| error.to_string())
}

#[track_caller]
fn check(yaml: &str, rows: &[(&str, &str)]) {
    let baton = baton();
    for (line, want) in rows {
        assert_eq!(translated(&baton, line, yaml.as_bytes()).as_deref(), Ok(*want), "{line}");
    }
}

#[test]
fn vllms_spellings_become_batons() {
    check(
        "",
        &[
            (
                "serve a_b --max_model_len=8_0 -q a_b",
                "serve a_b --max-model-len=8_0 --quantization=a_b",
            ),
            (
                "serve m --max-model-len -1 -dp=2",
                "serve m --max-model-len=-1 --data-parallel-size=2",
            ),
            ("serve --api-key a b --model m", "serve m --api-key=a --api-key=b"),
            ("serve --port 1 --model=m --port 2", "serve m --port=2"),
            ("--log-level debug serve -ep m", "serve m --log-level=debug --enable-expert-parallel"),
            (
                "serve m --gpu-mem 0.5 --ssl-certfile c",
                "serve m --gpu-memory-utilization=0.5 --tls-cert=c",
            ),
            ("serve m --disable-prefix-caching", "serve m --no-enable-prefix-caching"),
            ("serve m --no-enforce-eager --quantization None", "serve m"),
            ("serve m --api-key None --tls-ca None", "serve m --api-key=None --tls-ca=None"),
            ("serve --help=all", "serve --help"),
            ("serve m --cluster-t c", "serve m --cluster-t c"),
            (
                "worker m --etcd-password -p --etcd-endpoints a --etcd-endpoints b",
                "worker m --etcd-password=-p --etcd-endpoints=a --etcd-endpoints=b",
            ),
            ("serve --port 1 -- --a_b", "serve --port=1 -- --a_b"),
            ("chat --model m --max_tokens 1", "chat --model m --max_tokens 1"),
        ],
    );
}

#[test]
fn dotted_keys_make_one_object() {
    check(
        "",
        &[
            (
                "serve m --hf_overrides.a_b.c 1.5 --hf-overrides.a_b.d=x --hf-overrides.e 8K",
                r#"serve m --hf-overrides={"a_b":{"c":1.5,"d":"x"},"e":8192}"#,
            ),
            (
                r#"serve m --hf-overrides.a+ y,z --hf-overrides {"a":["x"]} --hf-overrides.b False"#,
                r#"serve m --hf-overrides={"a":["x","y","z"],"b":false}"#,
            ),
            (
                "serve m -sc.method ngram --spec-tokens 3",
                r#"serve m --speculative-config={"method":"ngram","num_speculative_tokens":3}"#,
            ),
        ],
    );
}

#[test]
fn the_log_names_what_changes_nothing_and_says_why() {
    let kernels = "(only tunes vLLM's kernels and compiler)";
    for form in ["-O3", "-O 3", "-O=3", "-O.mode=3"] {
        let want = format!("serve m # --optimization-level {kernels}");
        check("", &[(&format!("serve {form} m"), &want)]);
    }
    check(
        "",
        &[
            (
                "serve m --cudagraph-capture-sizes 1 2 -pp 1 --no-monokernel -cc.mode 3",
                &format!(
                    "serve m # --cudagraph-capture-sizes --no-monokernel --compilation-config \
                     {kernels}, --pipeline-parallel-size (as it is anyway)"
                ),
            ),
            (
                r#"serve m --structured-outputs-config {"backend":"xgrammar","reasoning_parser":"qwen3"}"#,
                "serve m --structured-outputs-config={\"reasoning_parser\":\"qwen3\"} \
                 # --structured-outputs-config.backend (llguidance enforces constraints)",
            ),
            ("serve m --tokenizer m", "serve m # --tokenizer (as it is anyway)"),
            (
                "BATON_SEED=1 BATON_UDS= serve m",
                "serve m # --seed (each request has a seed of its own)",
            ),
        ],
    );
}

#[test]
fn each_entry_is_accepted_or_refused_with_its_advice() {
    let baton = baton();
    for rule in Rule::all() {
        let outcome = |value| translated(&baton, &format!("serve m --{}={value}", rule.name), b"");
        let given = outcome(if rule.arity == Arity::Switch { "true" } else { "s3cret" });
        assert_eq!(given.is_err(), rule.harmless.is_some(), "{given:?}");
        let (Ok(said) | Err(said)) = given;
        assert!(said.contains(rule.name) && said.contains(rule.reason), "{said}");
        assert!(!said.contains("s3cret"), "{said}");
        let harmless = rule.harmless.unwrap_or_default().split_terminator('|');
        for value in harmless.filter(|value| !value.starts_with('@')) {
            assert!(outcome(value).unwrap().contains(rule.name));
        }
    }
}

#[test]
fn a_flag_has_one_meaning() {
    let baton = baton();
    let (names, mut seen) = (Names(baton.find_subcommand("worker").unwrap()), HashSet::new());
    for rule in Rule::all() {
        assert!(seen.insert(rule.name) && names.own(rule.name).is_none(), "{}", rule.name);
    }
    for flag in OBEYED.split_whitespace().filter(|&flag| flag != "model") {
        assert!(names.own(flag).is_some(), "{flag}");
    }
    for (short, _) in SHORT_FORMS {
        assert!(names.setting(short).is_some(), "{short}");
    }
}

#[test]
fn the_line_wins_over_the_file_and_the_file_over_variables() {
    let yaml = "model: f\nport: 1\napi_key: [a, b]\nssl-certfile: c\nenable-prefix-caching: yes";
    let of_file = "--port=1 --api-key=a --api-key=b --tls-cert=c --enable-prefix-caching";
    check(
        yaml,
        &[
            ("serve --config FILE", &format!("serve f {of_file}")),
            ("BATON_CONFIG=FILE serve m", &format!("serve m {of_file}")),
            (
                "serve --port 2 --config=FILE --api-key k --tls-cert d --no-enable-prefix-caching --model m",
                "serve m --port=2 --api-key=k --tls-cert=d --no-enable-prefix-caching",
            ),
        ],
    );
    check(
        "cluster-token: t",
        &[(
            "serve m --config FILE --no-cluster-token",
            "serve m --cluster-token=t --no-cluster-token",
        )],
    );
    check(
        "enable-tower-connector-lora: true",
        &[(
            "serve m --config FILE --no-enable-tower-connector-lora",
            "serve m # --no-enable-tower-connector-lora (as it is anyway)",
        )],
    );
}

#[test]
fn a_file_has_each_form_of_value() {
    for (yaml, want) in [
        ("# nothing yet", ""),
        ("enforce-eager: false\nquantization: null\nserved-model-name: []", ""),
        ("enable-prefix-caching: false", " --no-enable-prefix-caching"),
        ("port: 1\nport: 2\nmax-model-len: 25.6k", " --port=2 --max-model-len=25.6k"),
        ("api-key: 007\nhf-token: true", " --api-key=007 --hf-token"),
        ("kv-offloading-size: 0.5", " --kv-offloading-size=0.5"),
        ("served-model-name: --api-key", " --served-model-name=--api-key"),
        ("default-chat-template-kwargs: {a: 0.5}", r#" --default-chat-template-kwargs={"a":0.5}"#),
        ("allowed-origins: []", " --allowed-origins=[]"),
        ("allowed-origins: ['*']", r#" --allowed-origins=["*"]"#),
        ("hf-overrides:\n  a:\n    b: true", r#" --hf-overrides={"a":{"b":true}}"#),
        ("hf-overrides: '{\"a\": 1}'\nhf-overrides.b: [2]", r#" --hf-overrides={"a":1,"b":[2]}"#),
    ] {
        check(yaml, &[("serve m --config FILE", &format!("serve m{want}"))]);
    }
}

#[test]
fn a_file_is_read_as_editors_save_it() {
    let yaml = "\u{feff}port: 1\r\nserved-model-name: é\r\n";
    let utf16 = Vec::from_iter(yaml.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [yaml.as_bytes(), &utf16] {
        let line = translated(&baton(), "serve m --config FILE", bytes);
        assert_eq!(line.unwrap(), "serve m --port=1 --served-model-name=é");
    }
}

#[test]
fn a_mistake_is_named_and_no_secret_is_repeated() {
    for (flags, yaml, want) in [
        ("--config FILE.gone", "", "there is no such file"),
        ("--config", "", "a value is required for '--config"),
        ("--config FILE --config FILE", "", "given twice"),
        ("--config FILE", "api-key: s3cret\nport: [", "line 2"),
        ("--config FILE", "api-key s3cret", "expected YAML with lines like"),
        ("--config FILE", "api-kye: s3cret", r#""api-kye" is not a setting of `baton serve`"#),
        ("--config FILE", "config: other.yaml", "is not a setting"),
        ("--config FILE", "api-key:", "api-key is empty"),
        ("--config FILE", "api-keys-file: null", "api-keys-file is empty"),
        ("--config FILE", "ssl-cert-reqs: null", "ssl-cert-reqs is empty"),
        ("--config FILE", "api-key: no", "give it a value, in quotes"),
        ("--config FILE", "api-key:\n  - s3cret\n  -", "api-key has an empty item"),
        ("--config FILE", "api-key: [s3cret, no]", "give it a value, in quotes"),
        ("--config FILE", "api-key: {s3cret}", "api-key is text; put it in quotes"),
        ("--config FILE", "cluster-token: [s3cret]", "put it in quotes"),
        ("--config FILE", "served-model-name: 3.10", "put it in quotes"),
        ("--config FILE", "api-key: 12e45678", "on line 1 reads as no finite number"),
        ("--config FILE", "revision: 1234e56", "put it in quotes"),
        ("--config FILE", "enforce-eager: s3cret", "true or false"),
        ("--config FILE", "middleware: auth.check", "--middleware is not supported"),
        ("BATON_PIPELINE_PARALLEL_SIZE=2", "", "--pipeline-parallel-size can only be 1"),
        ("--pipeline-parallel 2 --grpc", "", "parallel\n       --grpc is not"),
        ("--tokenizer other", "", "can only be the same as --model"),
        ("--model other", "", "unexpected argument"),
        ("--no-api-key", "", "unexpected argument"),
        ("--seed", "", "--seed needs a value"),
        ("--hf-overrides [] --hf-overrides.a 1", "", "is not a JSON object"),
    ] {
        let message = read(&format!("serve m {flags}"), yaml).unwrap_err();
        assert!(message.contains(want) && !message.contains("s3cret"), "{flags}: {message}");
    }
}

#[test]
fn vllms_values_have_their_meaning() {
    for (length, want) in [("auto", None), ("-1", None), ("25.6k", Some(25_600))] {
        let flags = "--shutdown-timeout 5 --max-num-queued-tokens 1k --log-level WARNING";
        let cli = read(&format!("serve m --max-model-len {length} {flags}"), "").unwrap();
        let cli::Command::Serve(args) = cli.command else { unreachable!() };
        assert_eq!(args.engine.settings().max_model_len.map(u32::from), want);
        assert_eq!((args.drain.drain_timeout.as_secs(), args.engine.max_queued_tokens), (5, 1000));
        assert_eq!(cli.log_level, "warn");
    }
}
