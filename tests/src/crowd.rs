//! Keeps an answer of a tiny model running while a test acts on it.

use reqwest::Response;
use serde_json::json;

use crate::Server;
use crate::http::COMPLETIONS;

/// Long answers that make every step slow, until this is dropped. Alone, a tiny model gives 2,000
/// tokens in a tenth of a second, which a test that is held up would miss. Beside these it needs
/// several seconds.
pub struct Crowd {
    _stream: Response,
}

impl Crowd {
    /// It leaves two of a CPU worker's slots free.
    pub const SIZE: u32 = 30;

    /// Asks for `model`, or for the only one.
    pub async fn on(server: &Server, model: Option<&str>) -> Self {
        let body = json!({"model": model, "prompt": vec![7; 4000], "max_tokens": 4000,
            "ignore_eos": true, "n": Self::SIZE, "stream": true});
        Self { _stream: server.http.accepted(COMPLETIONS, &body).await }
    }
}

/// Returns the output of `answer`, and makes `calls` while it runs beside a crowd.
pub async fn while_it_runs<T>(
    server: &Server,
    answer: impl Future<Output = T>,
    calls: impl AsyncFnOnce(Crowd),
) -> T {
    server.wait_until_idle().await;
    let crowd = Crowd::on(server, None).await;
    let calls = async {
        server.wait_for_load(Crowd::SIZE + 1, 0).await;
        calls(crowd).await;
    };
    tokio::join!(answer, calls).0
}
