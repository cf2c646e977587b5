//! `baton status`: a cluster as a table.

use std::io::{self, Write};

use anyhow::Result;
use baton_proto::v1::debug_client::DebugClient;
use baton_proto::v1::{self, ClusterWorker, DescribeClusterResponse};

use crate::client::{UrlArgs, printable};

/// Enough to tell the versions of a model apart.
const FINGERPRINT_CHARS: usize = 12;
const COLUMNS: usize = 9;
const HEADINGS: [&str; COLUMNS] =
    ["WORKER", "ROLE", "STATE", "MODEL", "FINGERPRINT", "CONTEXT", "RUNNING", "WAITING", "KV"];
/// The columns from here on hold numbers.
const FIRST_NUMBER: usize = 5;

pub async fn run(gateway: UrlArgs) -> Result<()> {
    let request = v1::DescribeClusterRequest {};
    let describe = async |channel| DebugClient::new(channel).describe_cluster(request).await;
    let cluster = gateway.ask(describe).await?.into_inner();
    match io::stdout().write_all(render(&cluster).as_bytes()) {
        // As under `head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn render(cluster: &DescribeClusterResponse) -> String {
    let workers = &cluster.workers;
    let ready = workers.iter().filter(|worker| worker.state() == v1::MemberState::Ready).count();
    let mut text = match cluster.cluster.as_str() {
        "" => "Single process".to_owned(),
        name => format!("Cluster {}", printable(name)),
    };
    text += &format!(": {ready} of {} workers ready\n", workers.len());
    if !cluster.registry_problem.is_empty() {
        let problem = printable(&cluster.registry_problem);
        text += &format!("Showing the workers last heard of, since {problem}\n");
    }
    if !workers.is_empty() {
        let rows = [HEADINGS.map(str::to_owned)].into_iter().chain(workers.iter().map(row));
        text += &format!("\n{}", table(&rows.collect::<Vec<_>>()));
    }
    text
}

fn row(worker: &ClusterWorker) -> [String; COLUMNS] {
    let state = worker.state().as_str_name().trim_start_matches("MEMBER_STATE_").to_lowercase();
    let load = |cell: fn(&v1::WorkerLoad) -> String| worker.load.as_ref().map(cell);
    let language = Some(&worker.model).filter(|name| !name.is_empty());
    let models = language.into_iter().chain(&worker.repository_models);
    let cells = [
        Some(worker.name.clone()),
        worker.registered.then(|| worker.role.clone()),
        Some(if worker.registered { state } else { format!("{state} (unregistered)") }),
        Some(Vec::from_iter(models.map(String::as_str)).join(",")),
        language.map(|_| worker.fingerprint.chars().take(FINGERPRINT_CHARS).collect()),
        language.map(|_| worker.max_model_len.to_string()),
        load(|load| load.requests_running.to_string()),
        load(|load| load.requests_waiting.to_string()),
        load(|load| {
            let share = f64::from(load.kv_pages_held) / f64::from(load.kv_pages_total.max(1));
            format!("{:.0}%", 100.0 * share)
        }),
    ];
    cells.map(|cell| cell.as_deref().map_or("-".to_owned(), printable))
}

fn table(rows: &[[String; COLUMNS]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let pad = |(column, cell): (usize, &String)| match (column, widths[column]) {
        (..FIRST_NUMBER, width) => format!("{cell:<width$}"),
        (_, width) => format!("{cell:>width$}"),
    };
    let line = |row: &[String; COLUMNS]| row.iter().enumerate().map(pad).collect::<Vec<_>>();
    rows.iter().map(|row| line(row).join("  ") + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_lines_up_and_shows_what_is_amiss() {
        let ready = ClusterWorker {
            name: "10.0.0.1:8101".into(),
            state: v1::MemberState::Ready.into(),
            registered: true,
            role: "both".into(),
            model: "smol".into(),
            fingerprint: "0123456789abcdef".into(),
            max_model_len: 8192,
            load: Some(v1::WorkerLoad {
                requests_running: 12,
                kv_pages_held: 1,
                kv_pages_total: 4,
                ..Default::default()
            }),
            ..Default::default()
        };
        let unregistered = ClusterWorker { name: "b:1".into(), registered: false, ..ready.clone() };
        let unreachable = ClusterWorker {
            name: "c:1".into(),
            state: v1::MemberState::Unreachable.into(),
            model: "é\n\x1b".into(),
            load: None,
            ..ready.clone()
        };
        let cluster = DescribeClusterResponse {
            cluster: "prod".into(),
            registry_problem: "etcd is unavailable: no answer in 3s".into(),
            workers: vec![ready, unregistered, unreachable],
        };
        let want = r"Cluster prod: 2 of 3 workers ready
Showing the workers last heard of, since etcd is unavailable: no answer in 3s

WORKER         ROLE  STATE                 MODEL      FINGERPRINT   CONTEXT  RUNNING  WAITING   KV
10.0.0.1:8101  both  ready                 smol       0123456789ab     8192       12        0  25%
b:1            -     ready (unregistered)  smol       0123456789ab     8192       12        0  25%
c:1            both  unreachable           é\n\u{1b}  0123456789ab     8192        -        -    -
";
        assert_eq!(render(&cluster), want);
    }
}
