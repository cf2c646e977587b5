//! Fetching by name.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use baton_hub::{Hub, locate};
use baton_model::{DraftModel, Model};
use tempfile::TempDir;

use crate::{
    files, fixture,
    mock_hub::{Fault, MockHub, NAME, etag},
};

const WEIGHTS: &str = "model.safetensors";

struct Setup {
    mock: MockHub,
    hub: Hub,
    home: TempDir,
}

impl Setup {
    fn new(model: &str) -> Self {
        let (mock, home) = (MockHub::serving(model), TempDir::new().unwrap());
        let cache = home.path().join("hub");
        let hub = Hub { endpoint: mock.endpoint.clone(), cache, token: None, offline: false };
        Self { mock, hub, home }
    }

    /// Expects a snapshot with exactly the hub's files.
    #[track_caller]
    fn fetched(&self, revision: Option<&str>) -> PathBuf {
        let folder = self.hub.fetch(NAME, revision).unwrap();
        assert!(files(&folder) == self.mock.state().files);
        folder
    }

    #[track_caller]
    fn refused(&self, name: &str, revision: Option<&str>, words: &[&str]) {
        let error = self.hub.fetch(name, revision).unwrap_err().to_string();
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }

    fn repository(&self) -> PathBuf {
        self.hub.cache.join("models--owner--tiny")
    }

    /// Where each download of weights since the last call began.
    fn weight_offsets(&self) -> Vec<usize> {
        let downloads = self.mock.take_downloads();
        downloads.iter().filter(|x| x.path.ends_with(WEIGHTS)).map(|x| x.offset).collect()
    }
}

#[test]
fn a_model_lands_in_the_layout_of_the_python_client_and_is_fetched_once() {
    let setup = Setup::new("llama3");
    let (folder, commit) = (setup.fetched(None), "a".repeat(40));
    Model::open(&folder).unwrap();
    assert_eq!(folder, setup.repository().join("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(setup.repository().join("refs/main")).unwrap(), commit);
    for (name, bytes) in files(&folder) {
        let blob = Path::new("../../blobs").join(etag(&name, &bytes));
        assert_eq!(fs::read_link(folder.join(name)).unwrap(), blob);
    }
    setup.mock.take_downloads();
    setup.fetched(None);
    assert_eq!(setup.mock.state().seen.len(), 1, "only the revision is looked up");
}

#[test]
fn a_head_needs_no_tokenizer_and_is_then_found_offline() {
    let mut setup = Setup::new("llama-eagle3");
    let folder = setup.hub.fetch_head(NAME, None).unwrap();
    DraftModel::eagle3(&folder, &Model::open(&fixture("llama")).unwrap()).unwrap();
    setup.hub.offline = true;
    assert_eq!(setup.hub.fetch_head(NAME, None).unwrap(), folder);
    setup.refused(NAME, None, &["not complete"]);
}

#[test]
fn an_adapter_is_fetched_unless_its_config_is_refused_and_is_then_found_offline() {
    let mut setup = Setup::new("adapters/llama");
    let config = setup.mock.state().files["adapter_config.json"].clone();
    let dora = br#"{"peft_type": "LORA", "use_dora": true}"#;
    setup.mock.state().files.insert("adapter_config.json".into(), dora.into());
    let refusal = setup.hub.fetch_adapter(NAME).unwrap_err().to_string();
    assert!(refusal.contains("use_dora") && setup.weight_offsets().is_empty(), "{refusal}");

    setup.mock.state().files.insert("adapter_config.json".into(), config);
    setup.mock.state().commit = "b".repeat(40);
    let folder = setup.hub.fetch_adapter(NAME).unwrap();
    assert!(files(&folder) == setup.mock.state().files);
    setup.hub.offline = true;
    assert_eq!(setup.hub.fetch_adapter(NAME).unwrap(), folder);
    setup.refused(NAME, None, &["not complete"]);
}

#[test]
fn a_tiktoken_file_is_fetched_only_in_place_of_a_tokenizer() {
    for has_tokenizer in [true, false] {
        let mut setup = Setup::new("llama");
        setup.mock.state().files.insert("tiktoken.model".into(), b"AA== 0\n".into());
        setup.mock.state().files.retain(|name, _| has_tokenizer || name != "tokenizer.json");
        let folder = setup.hub.fetch(NAME, None).unwrap();
        assert_eq!(folder.join("tiktoken.model").exists(), !has_tokenizer);
        setup.hub.offline = true;
        assert_eq!(setup.hub.fetch(NAME, None).unwrap(), folder);
    }
}

#[test]
fn a_new_commit_fetches_only_what_changed() {
    let setup = Setup::new("llama");
    let old = setup.fetched(None);
    setup.mock.take_downloads();
    setup.mock.state().commit = "b".repeat(40);
    setup.mock.state().files.insert("chat_template.jinja".into(), b"new".into());
    assert_ne!(setup.fetched(None), old);
    assert_eq!(setup.mock.take_downloads().len(), 1);
    assert_eq!(setup.hub.fetch(NAME, Some(&"a".repeat(40))).unwrap(), old);
    assert!(setup.mock.state().seen.is_empty(), "a cached commit needs no request");
}

#[test]
fn a_template_in_a_subfolder_is_fetched_and_changes_the_fingerprint() {
    let setup = Setup::new("llama");
    let name = "additional_chat_templates/tool_use.jinja";
    setup.mock.state().files.insert(name.into(), b"tools".into());
    let model = Model::open(&setup.hub.fetch(NAME, None).unwrap()).unwrap();
    assert!(model.text_files().any(|file| file == (name, "tools")));
    assert_ne!(model.fingerprint(), Model::open(&fixture("llama")).unwrap().fingerprint());
}

#[test]
fn a_quantizers_own_config_is_fetched() {
    let setup = Setup::new("modelopt-nvfp4-moe");
    let model = Model::open(&setup.hub.fetch(NAME, None).unwrap()).unwrap();
    assert_eq!(model.quant_method, Some(baton_model::QuantMethod::ModelOpt));
}

#[test]
fn revisions_with_slashes_and_renamed_repositories_work() {
    let setup = Setup::new("llama");
    setup.fetched(Some("refs/pr/1"));
    assert!(setup.repository().join("refs/refs/pr/1").is_file());
    Model::open(&setup.hub.fetch("owner/renamed", None).unwrap()).unwrap();
}

#[test]
fn a_broken_download_resumes() {
    let setup = Setup::new("llama");
    setup.mock.state().faults.extend([1000, 500].map(Fault::BreakAfter));
    setup.fetched(None);
    assert_eq!(setup.weight_offsets(), [0, 1000, 1500]);

    let setup = Setup::new("llama");
    setup.mock.state().faults.extend([Fault::BreakAfter(1000), Fault::IgnoreRange]);
    setup.fetched(None);
    assert_eq!(setup.weight_offsets(), [0, 1000]);
}

#[test]
fn a_download_that_keeps_breaking_resumes_in_the_next_run() {
    let setup = Setup::new("llama");
    setup.mock.state().faults.extend([100; 5].map(Fault::BreakAfter));
    setup.refused(NAME, None, &[WEIGHTS, "broke off"]);
    assert!(!setup.repository().join("refs/main").exists());
    setup.mock.take_downloads();
    setup.fetched(None);
    assert_eq!(setup.weight_offsets(), [500]);
}

#[test]
fn a_hub_that_limits_the_rate_is_waited_for_unless_the_wait_is_long_or_needless() {
    let setup = Setup::new("llama");
    let busy = |seconds: u32| {
        let until = Instant::now() + Duration::from_secs(seconds.into());
        setup.mock.state().busy = Some((until, seconds));
    };
    busy(86_400);
    setup.refused(NAME, None, &["429", "try again in 86400s"]);

    let log = setup.home.path().join("log");
    let subscriber = tracing_subscriber::fmt().with_writer(fs::File::create(&log).unwrap());
    busy(3);
    tracing::subscriber::with_default(subscriber.finish(), || setup.fetched(None));
    let log = fs::read_to_string(log).unwrap();
    assert_eq!(log.matches("429 Too Many Requests; waiting 3s").count(), 1, "{log}");

    setup.mock.take_downloads();
    busy(600);
    setup.fetched(None);
    assert_eq!(setup.mock.state().seen.len(), 1, "the cached copy is used at once");
}

#[test]
fn corrupt_bytes_never_reach_the_cache() {
    let setup = Setup::new("llama");
    setup.mock.state().faults.extend([(); 6].map(|()| Fault::Corrupt));
    setup.refused(NAME, None, &[WEIGHTS, "checksum"]);
    setup.fetched(None);

    let setup = Setup::new("llama");
    setup.mock.state().etag_override = Some("0".repeat(40));
    setup.refused(NAME, None, &["config.json", "checksum"]);
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let setup = Setup::new("llama");
    fs::remove_file(fs::canonicalize(setup.fetched(None).join(WEIGHTS)).unwrap()).unwrap();
    setup.fetched(None);
}

#[test]
fn a_file_that_a_mirror_lacked_is_asked_for_again() {
    let setup = Setup::new("llama");
    setup.mock.state().mirror = true;
    let weights = setup.mock.state().files.remove(WEIGHTS).unwrap();
    setup.refused(NAME, None, &["no weights"]);
    setup.mock.state().files.insert(WEIGHTS.into(), weights);
    setup.fetched(None);
}

#[test]
fn a_cache_that_cannot_be_written_serves_what_it_has() {
    let setup = Setup::new("llama");
    let folder = setup.fetched(None);
    setup.mock.state().commit = "b".repeat(40);
    fs::write(folder.with_file_name("b".repeat(40)), "in the way").unwrap();
    assert_eq!(setup.fetched(None), folder);
    setup.refused(NAME, Some("refs/pr/1"), &["cannot write"]);
}

#[test]
fn concurrent_fetches_download_each_file_once() {
    let setup = Setup::new("llama3");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| setup.fetched(None));
        }
    });
    assert_eq!(setup.mock.take_downloads().len(), files(&fixture("llama3")).len());
}

#[test]
fn the_cache_stands_in_for_a_hub_that_is_away() {
    let mut setup = Setup::new("llama3");
    setup.mock.state().down = true;
    setup.refused(NAME, None, &["cannot reach", "HF_ENDPOINT"]);
    setup.mock.state().down = false;
    let folder = setup.fetched(None);
    setup.mock.state().down = true;
    assert_eq!(setup.fetched(None), folder);

    setup.hub.offline = true;
    setup.mock.take_downloads();
    assert_eq!(setup.fetched(None), folder);
    fs::remove_file(folder.join("model-00003-of-00003.safetensors")).unwrap();
    setup.refused(NAME, None, &["not complete", "HF_HUB_OFFLINE"]);
    assert!(setup.mock.state().seen.is_empty());
}

#[test]
fn the_token_opens_a_gated_model_and_goes_to_the_hub_alone() {
    let mut setup = Setup::new("llama");
    setup.mock.state().required_token = Some("right".into());
    setup.refused(NAME, None, &["gated", "accept its terms", "set HF_TOKEN"]);
    setup.hub.token = Some("wrong".into());
    setup.refused(NAME, None, &["gated", "HF_TOKEN is valid"]);
    setup.hub.token = Some("right".into());
    setup.fetched(None);
    let stored = setup.mock.take_downloads().into_iter().find(|x| x.path.starts_with("/storage/"));
    assert_eq!(stored.unwrap().token, None);
}

#[test]
fn what_the_hub_lacks_is_named() {
    let setup = Setup::new("llama");
    setup.refused("owner/typo", None, &["owner/typo", "no such folder", "check the name"]);
    setup.refused(NAME, Some("v9"), &["--revision"]);
    for (file, word) in [(WEIGHTS, "safetensors"), ("tokenizer.json", ""), ("config.json", "")] {
        let setup = Setup::new("llama");
        setup.mock.state().files.remove(file);
        setup.refused(NAME, None, &["has no", if word.is_empty() { file } else { word }]);
    }
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let setup = Setup::new("llama");
    setup.mock.state().files.insert("config.json".into(), br#"{"model_type": "gpt2"}"#.into());
    setup.refused(NAME, None, &["gpt2", "not supported"]);
    assert_eq!(setup.mock.take_downloads().len(), 1);
}

#[test]
fn a_scheme_in_a_quantizers_own_config_is_refused_before_the_weights_are_fetched() {
    for (file, config, word) in [
        ("hf_quant_config.json", r#"{"quantization": {"quant_algo": "W4A8_AWQ"}}"#, "W4A8_AWQ"),
        ("quantize_config.json", r#"{"bits": 3}"#, "3-bit"),
        ("quant_config.json", r#"{"version": "GEMV"}"#, "GEMV"),
    ] {
        let setup = Setup::new("llama");
        setup.mock.state().files.insert(file.into(), config.into());
        setup.refused(NAME, None, &[file, word, "not supported"]);
        assert!(setup.weight_offsets().is_empty());
    }
}

#[test]
fn a_leftover_quantizers_config_does_not_bar_a_cached_model() {
    let setup = Setup::new("llama");
    fs::write(setup.fetched(None).join("quantize_config.json"), r#"{"bits": 3}"#).unwrap();
    assert_eq!(Model::open(&setup.hub.fetch(NAME, None).unwrap()).unwrap().quant_method, None);
}

#[test]
fn no_name_leads_out_of_the_cache() {
    let setup = Setup::new("llama3");
    for name in ["", "../up", "./models/x", "/models/x", "a/b/c", "a--b", "a/b?c"] {
        setup.refused(name, None, &["neither a folder nor"]);
    }
    for revision in ["", "..", "../../x", "/x", "a//b"] {
        setup.refused(NAME, Some(revision), &["revision"]);
    }
    assert!(setup.mock.state().seen.is_empty());

    let index = br#"{"weight_map": {"x": "../../../../x.safetensors"}}"#;
    setup.mock.state().files.insert("model.safetensors.index.json".into(), index.into());
    setup.refused(NAME, None, &["same folder"]);
    setup.mock.state().commit = "b".repeat(40);
    setup.mock.state().etag_override = Some("../../../x".into());
    setup.refused(NAME, None, &["like a model hub"]);
    setup.mock.state().commit = format!("../../../{}", "c".repeat(31));
    setup.refused(NAME, None, &["like a model hub"]);
    assert_eq!(fs::read_dir(setup.home.path()).unwrap().count(), 1);
}

#[test]
fn a_folder_is_used_as_it_is() {
    let folder = fixture("llama");
    assert_eq!(locate(folder.to_str().unwrap(), None).unwrap(), folder);
    let error = locate(folder.join(WEIGHTS).to_str().unwrap(), None).unwrap_err();
    assert!(error.to_string().contains("give the model's folder"));
}

#[test]
fn variables_have_the_precedence_of_the_python_client() {
    let home = TempDir::new().unwrap();
    let hub = |vars: &[(&str, &str)]| {
        let vars = [vars, &[("HOME", home.path().to_str().unwrap())]].concat();
        Hub::from_vars(|name| vars.iter().find(|x| x.0 == name).map(|x| x.1.into()))
    };
    let (xdg, hf) = (("XDG_CACHE_HOME", "~/xdg"), ("HF_HOME", "~/hf"));
    assert_eq!(hub(&[("HF_HOME", "")]).cache, home.path().join(".cache/huggingface/hub"));
    assert_eq!(hub(&[xdg]).cache, home.path().join("xdg/huggingface/hub"));
    assert_eq!(hub(&[xdg, hf]).cache, home.path().join("hf/hub"));
    assert_eq!(hub(&[hf, ("HF_HUB_CACHE", "models")]).cache, Path::new("models"));

    fs::write(home.path().join("token"), "saved\n").unwrap();
    assert_eq!(hub(&[]).token, None);
    assert_eq!(hub(&[("HF_HOME", "~")]).token.unwrap(), "saved");
    assert_eq!(hub(&[("HF_HOME", "~"), ("HF_TOKEN", "given")]).token.unwrap(), "given");
    let offline = ["1", "TRUE", "0", ""].map(|value| hub(&[("HF_HUB_OFFLINE", value)]).offline);
    assert_eq!(offline, [true, true, false, false]);
}
