//! A turn is the stateless request with the whole history, only faster.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, ChatMessage, GenerateRequest, tokenize_request};
use baton_tests::models::smol;
use baton_tests::{Cluster, Server};

use super::{get, open, turn};

const PAGE_TOKENS: usize = 16;
const ANSWER_TOKENS: u32 = 10;
const LINES: [&str; 4] = [
    "Ada keeps bees in a walled garden near the river, and sells their honey on Sundays.",
    " Where does she keep them?",
    " What does she sell?",
    " On which day?",
];

/// What a client without sessions would keep.
struct Conversation {
    id: &'static str,
    /// `None` in a session of tokens.
    messages: Option<Vec<ChatMessage>>,
    /// The last prompt and its answer.
    tokens: Vec<u32>,
}

async fn tokenize(gateway: &Server, input: tokenize_request::Input) -> Vec<u32> {
    let request = v1::TokenizeRequest { input: Some(input), ..Default::default() };
    gateway.grpc.inference().tokenize(request).await.unwrap().into_inner().token_ids
}

impl Conversation {
    /// Takes a turn and compares it with the stateless request. Returns how many of the tokens that
    /// it shares with the turn before were not cached.
    async fn say(&mut self, gateway: &Server, line: &str) -> usize {
        let message = |role: &str, content: &str| ChatMessage {
            role: role.into(),
            content: content.into(),
            ..Default::default()
        };
        let (new, prompt, whole) = match &mut self.messages {
            None => {
                let added = tokenize(gateway, tokenize_request::Input::Text(line.into())).await;
                let ids = [self.tokens.clone(), added].concat();
                (Input::Text(line.into()), ids.clone(), Input::Tokens(v1::Tokens { ids }))
            }
            Some(messages) => {
                messages.push(message("user", line));
                let whole = v1::Chat { messages: messages.clone(), ..Default::default() };
                let prompt = tokenize(gateway, tokenize_request::Input::Chat(whole.clone())).await;
                let new = v1::Chat { messages: vec![message("user", line)], ..Default::default() };
                (Input::Chat(new), prompt, Input::Chat(whole))
            }
        };
        let in_session = GenerateRequest { session_id: self.id.into(), ..turn(new, ANSWER_TOKENS) };
        // Its own salt keeps it from filling the cache for the session.
        let (session_id, cache_salt) = (String::new(), "stateless".into());
        let stateless = GenerateRequest { session_id, cache_salt, ..turn(whole, ANSWER_TOKENS) };
        let grpc = &gateway.grpc;
        let (got, want) =
            tokio::try_join!(grpc.generate(in_session), grpc.generate(stateless)).unwrap();
        assert_eq!((&got.token_ids, &got.text), (&want.token_ids, &want.text));
        let usage = got.usage.unwrap();
        assert_eq!(usage.prompt_tokens as usize, prompt.len());

        let shared = prompt.iter().zip(&self.tokens).take_while(|(now, then)| now == then).count();
        assert!(self.tokens.is_empty() || shared > PAGE_TOKENS, "{shared} tokens prove nothing");
        self.tokens = [prompt, got.token_ids].concat();
        if let Some(messages) = &mut self.messages {
            messages.push(message("assistant", &got.text));
        }
        shared.saturating_sub(usage.cached_tokens as usize)
    }
}

async fn two_of_each(cluster: &Cluster) -> ([Server; 2], [Server; 2]) {
    let (worker, gateway) = (|| cluster.worker(smol(), ""), || cluster.gateway(2, ""));
    let (a, b, c, d) = tokio::join!(worker(), worker(), gateway(), gateway());
    ([a, b], [c, d])
}

#[tokio::test]
async fn turns_through_two_gateways_equal_the_stateless_run_and_survive_every_restart() {
    let mut cluster = Cluster::start().await;
    let (workers, gateways) = two_of_each(&cluster).await;
    let mut conversations = [("tokens", None), ("chat", Some(Vec::new()))]
        .map(|(id, messages)| Conversation { id, messages, tokens: Vec::new() });
    for conversation in &mut conversations {
        open(&gateways[1], conversation.id).await;
        for (line, gateway) in LINES[..3].iter().zip(gateways.iter().cycle()) {
            let uncached = conversation.say(gateway, line).await;
            assert!(uncached <= PAGE_TOKENS, "{}: {uncached} shared tokens", conversation.id);
        }
    }
    let before = get(&gateways[0], "chat").await.unwrap();

    drop((workers, gateways));
    cluster.etcd.restart().await;
    let (_worker, gateway) = tokio::join!(cluster.worker(smol(), ""), cluster.gateway(1, ""));
    assert_eq!(get(&gateway, "chat").await.unwrap(), before);
    for conversation in &mut conversations {
        conversation.say(&gateway, LINES[3]).await;
    }
}
