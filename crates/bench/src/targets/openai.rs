//! OpenAI's completions and chat completions, streamed, and its embeddings.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::Client;
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Answer, Served, Server, Target};
use crate::http::{self, BODY_BYTES_MAX, body, call, complaint, failure};
use crate::{Batch, Input, Turn};

const EMBEDDINGS: &str = "embeddings";

pub struct OpenAi {
    /// Each with its URL up to and including `/v1`.
    clients: Vec<(Client, String)>,
    model: Served,
}

impl OpenAi {
    /// `servers` is not empty.
    pub async fn connect(servers: &[Server], model: Option<&str>) -> Result<Self> {
        let clients = servers.iter().map(client).collect::<Result<Vec<_>>>()?;
        let (client, base) = &clients[0];
        let listed = match list_models(client, base).await {
            Ok(listed) => Ok(listed),
            // Not every server has the list, and the first request will tell what else is wrong.
            Err(_) if model.is_some() => Ok(Vec::new()),
            Err(error) => Err(error.context("it has to be the HTTP port of an OpenAI server")),
        };
        let model = listed.and_then(|listed| Served::choose(listed, model));
        let model = model.with_context(|| format!("cannot use {base}"))?;
        Ok(Self { clients, model })
    }
}

/// The URL that was given may end in `/v1` or not.
fn client(server: &Server) -> Result<(Client, String)> {
    let (client, url) = http::client(server)?;
    Ok((client, format!("{}/v1", url.strip_suffix("/v1").unwrap_or(&url))))
}

async fn list_models(client: &Client, base: &str) -> Result<Vec<Served>> {
    #[derive(Deserialize)]
    struct List {
        data: Vec<Model>,
    }
    #[derive(Deserialize)]
    struct Model {
        id: String,
        max_model_len: Option<u32>,
        parent: Option<String>,
    }
    let body = body(call(client.get(format!("{base}/models"))).await?).await?;
    let list: List = serde_json::from_slice(&body).context("its list of models is malformed")?;
    let served = |Model { id, max_model_len, parent }| Served {
        name: id,
        is_adapter: parent.is_some(),
        max_model_len,
        vocab_size: None,
    };
    Ok(list.data.into_iter().map(served).collect())
}

impl Target for OpenAi {
    /// The endpoint and the body.
    type Request = (&'static str, String);

    fn model(&self) -> &Served {
        &self.model
    }

    fn servers(&self) -> usize {
        self.clients.len()
    }

    fn prepare(&self, turn: Turn<'_>, _session: Option<&str>) -> Self::Request {
        let (endpoint, mut body) = turn.batch().map_or_else(|| completion(turn), embeddings);
        body["model"] = turn.model.unwrap_or(&self.model.name).into();
        for (name, value) in &turn.workload.extra_body {
            body[name] = value.clone();
        }
        (endpoint, body.to_string())
    }

    async fn send(
        &self,
        route: usize,
        (endpoint, body): Self::Request,
        answer: &mut Answer,
    ) -> Result<()> {
        let (client, base) = &self.clients[route % self.clients.len()];
        let request = client.post(format!("{base}/{endpoint}"));
        let mut response =
            call(request.header(CONTENT_TYPE, "application/json").body(body)).await?;
        if endpoint == EMBEDDINGS {
            return read_embeddings(&http::body(response).await?, answer);
        }
        let mut events = Events::default();
        while let Some(bytes) = response.chunk().await.map_err(failure)? {
            events.read(&bytes, answer)?;
        }
        ensure!(events.has_finished(answer), "the stream ended before its answer");
        Ok(())
    }
}

fn completion(turn: Turn<'_>) -> (&'static str, Value) {
    let message = |(role, content): (&str, String)| json!({"role": role, "content": content});
    let (endpoint, field, prompt) = match turn.input() {
        Input::Tokens(ids) => ("completions", "prompt", ids.into()),
        Input::Text(text) => ("completions", "prompt", text.into()),
        Input::Chat(chat) => {
            let mut messages: Value = chat.into_iter().map(message).collect();
            if let Some(file) = turn.image {
                let url = format!("data:image/jpeg;base64,{}", STANDARD.encode(file));
                let content = &mut messages[0]["content"];
                *content = json!([
                    {"type": "image_url", "image_url": {"url": url}},
                    {"type": "text", "text": content},
                ]);
            }
            ("chat/completions", "messages", messages)
        }
    };
    let workload = turn.workload;
    let mut body = json!({
        "max_tokens": turn.max_tokens,
        "temperature": workload.temperature,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    body[field] = prompt;
    // Not every server knows every option, so one that changes nothing is left out.
    let format = |schema| json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    let is_chat = field == "messages";
    let options = [
        ("ignore_eos", workload.ignore_eos.then_some(true.into())),
        ("top_p", workload.top_p.map(Value::from)),
        ("n", workload.n.map(Value::from)),
        ("logprobs", workload.logprobs.map(|n| if is_chat { true.into() } else { n.into() })),
        ("top_logprobs", workload.logprobs.filter(|_| is_chat).map(Value::from)),
        ("response_format", workload.json_schema.as_ref().map(format)),
    ];
    for (name, value) in options.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        body[name] = value;
    }
    (endpoint, body)
}

/// In base64, as OpenAI's clients ask for them.
fn embeddings(batch: Batch) -> (&'static str, Value) {
    let input = match batch {
        Batch::Tokens(lists) => Value::from(lists),
        Batch::Texts(texts) => texts.into(),
    };
    (EMBEDDINGS, json!({"input": input, "encoding_format": "base64"}))
}

fn read_embeddings(body: &[u8], answer: &mut Answer) -> Result<()> {
    #[derive(Deserialize)]
    struct Reply {
        data: Vec<IgnoredAny>,
        usage: Usage,
    }
    #[derive(Deserialize)]
    struct Usage {
        prompt_tokens: u32,
    }
    let reply: Reply = serde_json::from_slice(body).context("its embeddings are malformed")?;
    (answer.vectors, answer.prompt_tokens) = (reply.data.len() as u32, reply.usage.prompt_tokens);
    Ok(())
}

/// Reads server-sent events, each of which has its data on one line.
#[derive(Default)]
struct Events {
    line: Vec<u8>,
    /// The answers that have had their finish reason.
    finished: BTreeSet<u32>,
}

impl Events {
    fn has_finished(&self, answer: &Answer) -> bool {
        !self.finished.is_empty() && self.finished.len() == answer.arrivals.len()
    }

    fn read(&mut self, bytes: &[u8], answer: &mut Answer) -> Result<()> {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(part);
            ensure!(self.line.len() <= BODY_BYTES_MAX, "an event is over {BODY_BYTES_MAX} bytes");
            if part.ends_with(b"\n") {
                let data = self.line.strip_prefix(b"data:").map(<[u8]>::trim_ascii);
                if let Some(data) = data.filter(|&data| !data.is_empty() && data != b"[DONE]") {
                    let event = serde_json::from_slice(data).context("an event is not JSON")?;
                    self.take_in(&event, answer)?;
                }
                self.line.clear();
            }
        }
        Ok(())
    }

    fn take_in(&mut self, event: &Value, answer: &mut Answer) -> Result<()> {
        ensure!(event["error"].is_null(), "{}", complaint(&event["error"]));
        for choice in event["choices"].as_array().into_iter().flatten() {
            let (index, delta) =
                (u32::deserialize(&choice["index"]).unwrap_or(0), &choice["delta"]);
            let texts = [
                &choice["text"],
                &delta["content"],
                &delta["reasoning"],
                &delta["reasoning_content"],
            ];
            if texts.iter().any(|text| text.as_str().is_some_and(|text| !text.is_empty())) {
                answer.arrived(index, 1);
            }
            answer.has_logprobs |= choice["logprobs"].is_object();
            if choice["finish_reason"].is_string() {
                self.finished.insert(index);
                if !answer.arrivals.contains_key(&index) {
                    // None of its tokens had any text.
                    answer.arrived(index, 0);
                }
            }
        }
        let usage = &event["usage"];
        for (count, reported) in [
            (&mut answer.output_tokens, &usage["completion_tokens"]),
            (&mut answer.prompt_tokens, &usage["prompt_tokens"]),
            (&mut answer.cached_tokens, &usage["prompt_tokens_details"]["cached_tokens"]),
        ] {
            *count = u32::deserialize(reported).unwrap_or(*count);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `want` is whether it finished, its chunks, and its output, prompt and cached tokens.
    #[track_caller]
    fn check(stream: &str, want: Result<(bool, usize, [u32; 3]), &str>) {
        for size in [1, 7, stream.len()] {
            let (mut events, mut answer) = (Events::default(), Answer::default());
            let read =
                stream.as_bytes().chunks(size).try_for_each(|part| events.read(part, &mut answer));
            let counts = [answer.output_tokens, answer.prompt_tokens, answer.cached_tokens];
            let got =
                read.map(|()| (events.has_finished(&answer), answer.chunks().count(), counts));
            assert_eq!(got.map_err(|error| error.to_string()), want.map_err(str::to_owned));
        }
    }

    #[test]
    fn a_stream_is_read_however_it_is_cut() {
        let completion = concat!(
            ": keep-alive\n\n",
            "data: {\"choices\":[{\"text\":\"é\",\"finish_reason\":null}],\"usage\":null}\r\n\r\n",
            "data:{\"choices\":[{\"text\":\"b c\",\"finish_reason\":\"length\"}]}\n\n",
        );
        let usage = concat!(
            r#"data: {"choices":[],"usage":{"completion_tokens":3,"prompt_tokens":9,"#,
            r#""prompt_tokens_details":{"cached_tokens":4}}}"#,
            "\n\ndata: [DONE]\n\n",
        );
        check(completion, Ok((true, 2, [2, 0, 0])));
        check(&format!("{completion}{usage}"), Ok((true, 2, [3, 9, 4])));
        let role =
            "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
        check(role, Ok((false, 0, [0; 3])));
        check(
            "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n",
            Ok((false, 1, [1, 0, 0])),
        );
        check("data: {\"error\":{\"message\":\"lost\"}}\n\ndata: [DONE]\n\n", Err("lost"));
        check("data: <html>\n\n", Err("an event is not JSON"));
    }

    #[test]
    fn every_answer_of_a_request_counts_and_has_to_finish() {
        let first = concat!(
            r#"data: {"choices":[{"index":1,"text":"a"},{"index":0,"text":"b","finish_reason":"length"}]}"#,
            "\n\n",
        );
        let second =
            "data: {\"choices\":[{\"index\":1,\"text\":\"c\",\"finish_reason\":\"stop\"}]}\n\n";
        check(first, Ok((false, 2, [2, 0, 0])));
        check(&format!("{first}{second}"), Ok((true, 3, [3, 0, 0])));
    }
}
