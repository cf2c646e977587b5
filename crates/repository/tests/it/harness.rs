use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use baton_repository::{
    DataType, Error, ErrorKind, Model, Options, Repository, Request, Response, Sequence,
    SequenceId, Tensor,
};
use baton_testkit::torch;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

/// With this edit, only a full or a preferred batch runs.
pub const NO_HURRY: (&str, &str) = ("delay_microseconds: 5000", "delay_microseconds: 3600000000");

pub const TWO_INSTANCES: (&str, &str) = ("{ kind:", "{ count: 2 kind:");

/// A repository with one of the test models, under a name that no other test uses.
pub struct Folder {
    root: TempDir,
    pub name: String,
    pub package: PathBuf,
}

impl Folder {
    /// Each edit replaces a part of the model's configuration. One of `""` adds to it.
    pub fn new(model: &str, edits: &[(&str, &str)]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let source =
            torch::repository(if model == "inverse" { "refused" } else { "models" }).join(model);
        let name = format!("{model}-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let folder =
            Self { root: TempDir::new().unwrap(), name, package: source.join("1/model.pt2") };
        let mut config = fs::read_to_string(source.join("config.pbtxt")).unwrap();
        for (old, new) in edits {
            assert!(config.contains(old), "{old} is not in {config}");
            config = config.replacen(old, new, 1);
        }
        folder.add_version("1");
        fs::write(folder.path("config.pbtxt"), config).unwrap();
        folder
    }

    /// Within the model's folder.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(&self.name).join(path)
    }

    pub fn add_version(&self, version: &str) {
        fs::create_dir_all(self.path(version)).unwrap();
        symlink(&self.package, self.path(version).join("model.pt2")).unwrap();
    }

    pub fn options(&self) -> Options {
        Options {
            folder: self.root.path().into(),
            libtorch: Some(torch::libtorch()),
            child_arguments: ["--ignored", "--nocapture", "--exact", "child"]
                .map(Into::into)
                .into(),
        }
    }

    pub async fn serve(&self) -> Model {
        Repository::load(self.options()).await.unwrap().model(&self.name, None).unwrap().clone()
    }

    pub async fn refusal(&self) -> String {
        format!("{:#}", Repository::load(self.options()).await.err().expect("it is refused"))
    }
}

pub async fn serve(model: &str, edits: &[(&str, &str)]) -> Model {
    Folder::new(model, edits).serve().await
}

/// The processes of the model called `name`.
pub fn children(name: &str) -> Vec<Pid> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let lists = Vec::from_iter(tasks.filter_map(|it| fs::read_to_string(it.join("children")).ok()));
    let is_its = |pid: &&str| {
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline"));
        command.is_ok_and(|command| command.contains(&format!("\0{name}/")))
    };
    let pids = lists.iter().flat_map(|list| list.split_whitespace()).filter(is_its);
    pids.map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
}

pub fn signal(model: &Model, signal: Signal) {
    let [child] = children(model.name())[..] else { panic!("the model has one process") };
    kill_process(child, signal).unwrap();
    // Its threads may run on for a moment.
    if signal == Signal::STOP {
        waitid(WaitId::Pid(child), WaitIdOptions::STOPPED).unwrap();
    }
}

pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Tensor { datatype: DataType::Fp32, shape: shape.into(), data }
}

pub fn integers(shape: &[usize], values: &[i64]) -> Tensor {
    let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Tensor { datatype: DataType::Int64, shape: shape.into(), data }
}

pub fn request<const N: usize>(inputs: [(&str, Tensor); N]) -> Request {
    Request {
        inputs: inputs.map(|(name, tensor)| (name.into(), tensor)).into(),
        ..Request::default()
    }
}

/// One row for `lookup`, whose table's row `id` is `[2 * id, 2 * id + 1]`.
pub fn lookup(ids: &[i64]) -> Request {
    let shape = [1, ids.len()];
    request([
        ("INPUT__0", integers(&shape, ids)),
        ("INPUT__1", floats(&shape, &vec![1.0; ids.len()])),
    ])
}

pub fn looked_up(ids: &[i64]) -> Tensor {
    let values =
        [0, 1].iter().flat_map(|column| ids.iter().map(move |id| (2 * id + column) as f32));
    floats(&[1, 2, ids.len()], &Vec::from_iter(values))
}

/// Adds `value` to a sequence of `accumulator`. `flags` may hold `start` and `end`.
pub fn step(id: u64, flags: &str, value: f32) -> Request {
    let (start, end) = (flags.contains("start"), flags.contains("end"));
    let sequence = Some(Sequence { owner: String::new(), id: SequenceId::Number(id), start, end });
    Request { sequence, ..request([("INPUT__0", floats(&[1, 4], &[value; 4]))]) }
}

#[track_caller]
pub fn assert_sum(outcome: Result<Response, Error>, sum: f32) {
    assert_eq!(outcome.unwrap().outputs[0].1, floats(&[1, 4], &[sum; 4]));
}

#[track_caller]
pub fn assert_fails(outcome: Result<Response, Error>, kind: ErrorKind, fragment: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind == kind && error.message.contains(fragment), "{error:?}");
}
