//! What `/health` and `/metrics` report.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use baton_worker::{RepositoryWorker, Worker};
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::registry::Registry;

/// Exists before the worker does, so that the process is live while its model loads.
#[derive(Default)]
pub struct ProcessMonitor {
    registry: Mutex<Registry>,
    /// Several if the process runs a whole group.
    pub workers: OnceLock<Vec<Worker>>,
    pub repository: OnceLock<RepositoryWorker>,
}

impl ProcessMonitor {
    /// None until the model has loaded.
    pub fn workers(&self) -> &[Worker] {
        self.workers.get().map_or(&[], Vec::as_slice)
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl baton_api::Monitor for ProcessMonitor {
    fn liveness(&self) -> Result<(), String> {
        self.workers().iter().try_for_each(Worker::liveness)
    }

    fn metrics(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry()).expect("writing to a string cannot fail");
        text
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::{Arc, mpsc};
    use std::time::Duration;

    use baton_gateway::testing::{soon, text_files};
    use baton_gateway::{Gateway, GenerateRequest, Prompt, transport};
    use baton_worker::ModelCard;
    use futures::StreamExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn the_liveness_probe_fails_only_while_a_step_is_stuck() {
        let (gate, permits) = mpsc::channel::<()>();
        let engine = baton_sim::Setup::new(8).engine_on(move || permits.recv().or(Ok(()))).unwrap();
        let card = ModelCard { text_files: text_files(), ..Default::default() };
        let worker = Worker::start(engine, card, Duration::from_millis(20)).unwrap();
        let channel =
            transport::in_process(baton_worker::WorkerProcess::from(worker.clone()).services());
        let monitor = Arc::new(ProcessMonitor::default());
        baton_worker::register_metrics([&worker], &mut monitor.registry());
        monitor.workers.get_or_init(|| vec![worker]);
        let gateway = Gateway::new(&mut monitor.registry());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(baton_api::http::serve_probes(
            listener,
            monitor,
            Arc::new(|| Ok(())),
            pending(),
        ));
        let get = async |path: &str| {
            let (mut connection, mut reply) = (TcpStream::connect(address).await?, String::new());
            connection.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
            connection.read_to_string(&mut reply).await.map(|_| reply)
        };
        let has = async |path, text| get(path).await.unwrap().contains(text);

        let client = async {
            gateway.readiness().any(async |ready| ready).await;
            assert!(has("/health", "200 OK").await);
            let _stuck = gateway.generate(GenerateRequest::new(Prompt::text("Hi"))).await;
            while !has("/health", "503 Service Unavailable").await {}
            assert!(has("/metrics", r#"baton_worker_available{model_name=""} 0"#).await);
            drop(gate);
            while !has("/health", "200 OK").await {}
        };
        tokio::select! {
            ended = gateway.use_worker("local", channel) => panic!("{ended}"),
            () = soon(client) => {}
        }
    }
}
