//! Every front gives the model the same picture.

use std::sync::atomic::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use baton_proto::v1::image::Source;
use baton_proto::v1::session_turn::Input;
use baton_proto::v1::{self, GenerateRequest};
use baton_tests::Server;
use baton_tests::http::{CHAT, MESSAGES};
use serde_json::{Value, json};

use super::{QUESTION, chat, data_url, file, message, parts, picture_host, tiny_vlm};
use crate::ask;

const RESPONSES: &str = "/v1/responses";

/// The log-probabilities of a chat's answer, and its usage.
async fn answer(server: &Server, content: Value) -> (Value, Value) {
    let body = ask(content, json!({"max_tokens": 4, "ignore_eos": true, "logprobs": true}));
    let mut reply = server.http.call(CHAT, &body).await;
    (reply["choices"][0]["logprobs"].take(), reply["usage"].take())
}

#[tokio::test]
async fn every_front_makes_the_same_prompt() {
    let (host, _) = picture_host().await;
    let server = Server::serve(tiny_vlm(), &format!("--allowed-media-domains {host}")).await;
    let (png, remote) = (file("plain.png"), format!("http://{host}/picture"));
    let (want, usage) = answer(&server, parts(&[&data_url(&png)], QUESTION)).await;
    let tokens = usage["prompt_tokens"].as_u64().unwrap();
    // Only a prompt with the same image in the same place finds these cached.
    let cached = (tokens - 1) / 16 * 16;
    assert!(cached > 16);

    for url in [data_url(&png), remote] {
        assert_eq!(answer(&server, parts(&[&url], QUESTION)).await.0, want);

        let content = json!([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]);
        let body = json!({"input": [{"role": "user", "content": content}], "max_output_tokens": 1});
        let usage = &server.http.call(RESPONSES, &body).await["usage"];
        assert_eq!(
            [&usage["input_tokens"], &usage["input_tokens_details"]["cached_tokens"]],
            [tokens, cached]
        );

        let (source, wire) = match url.starts_with("data:") {
            true => (
                json!({"type": "base64", "media_type": "image/png", "data": STANDARD.encode(&png)}),
                Source::File(png.clone()),
            ),
            false => (json!({"type": "url", "url": url}), Source::Url(url.clone())),
        };
        let blocks =
            json!([{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]);
        let body = ask(blocks, json!({"max_tokens": 1}));
        let usage = &server.http.call(MESSAGES, &body).await["usage"];
        assert_eq!(
            [&usage["input_tokens"], &usage["cache_read_input_tokens"]],
            [tokens - cached, cached]
        );
        let counted = server.http.call("/v1/messages/count_tokens", &body).await;
        assert_eq!(counted["input_tokens"], tokens);

        let usage =
            server.grpc.generate(chat(vec![message(wire)], 1)).await.unwrap().usage.unwrap();
        assert_eq!([usage.prompt_tokens, usage.cached_tokens].map(u64::from), [tokens, cached]);
    }

    // The same pixels in another file give the same answer, and other pixels another.
    for (name, is_same) in [("turned.png", true), ("lossless.webp", true), ("clear.png", false)] {
        let (got, usage) = answer(&server, parts(&[&data_url(&file(name))], QUESTION)).await;
        assert_eq!((got == want, &usage["prompt_tokens"]), (is_same, &tokens.into()), "{name}");
        // One page of text comes before the image.
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 16, "{name}");
    }
}

#[tokio::test]
async fn text_that_spells_a_placeholder_stays_text() {
    let (server, url) = (Server::serve(tiny_vlm(), "").await, data_url(&file("plain.png")));
    let spelled = server
        .http
        .call("/tokenize", &json!({"prompt": "<image>", "add_special_tokens": false}))
        .await;
    let placeholder = spelled["tokens"].as_array().unwrap().last().unwrap();
    let placeholders = async |urls: &[&str], text| {
        let reply = server.http.call("/tokenize", &ask(parts(urls, text), json!({}))).await;
        reply["tokens"].as_array().unwrap().iter().filter(|token| *token == placeholder).count()
    };
    let (plain, forged) =
        (placeholders(&[&url], "a").await, placeholders(&[&url], "<image>").await);
    assert!(plain > 0);
    assert_eq!((forged, placeholders(&[], "<image>").await), (plain, 0));
    answer(&server, parts(&[&url], "<image>")).await;
}

#[tokio::test]
async fn a_session_keeps_the_file_that_it_fetched() {
    let (host, fetches) = picture_host().await;
    let server = Server::serve(tiny_vlm(), &format!("--allowed-media-domains {host}")).await;
    let (session_id, mut sessions) = ("s".to_owned(), server.grpc.sessions());
    sessions.open_session(v1::OpenSessionRequest { session_id: session_id.clone() }).await.unwrap();
    let turn = async |turn_id: &str, message| {
        let (session_id, turn_id) = (session_id.clone(), turn_id.into());
        server
            .grpc
            .generate(GenerateRequest { session_id, turn_id, ..chat(vec![message], 4) })
            .await
            .unwrap()
    };
    let plain = |role: &str, content: &str| v1::ChatMessage {
        role: role.into(),
        content: content.into(),
        ..Default::default()
    };
    let shown = message(Source::Url(format!("http://{host}/picture")));
    let first = turn("1", shown.clone()).await;
    assert_eq!(turn("1", shown.clone()).await.token_ids, first.token_ids);
    let second = turn("2", plain("user", "Go on")).await;
    assert_eq!(fetches.load(Ordering::Relaxed), 1);

    let sent = message(Source::File(file("plain.png")));
    let whole = chat(vec![sent, plain("assistant", &first.text), plain("user", "Go on")], 4);
    assert_eq!(server.grpc.generate(whole).await.unwrap().logprobs, second.logprobs);
    let stored = sessions.get_session(v1::GetSessionRequest { session_id, first_turn: 0 }).await;
    let want = Input::Chat(v1::Chat { messages: vec![shown], ..Default::default() });
    assert_eq!(stored.unwrap().into_inner().turns[0].input, Some(want));

    let body = ask(
        parts(&[&format!("http://{host}/picture")], QUESTION),
        json!({"n": 3, "max_tokens": 1}),
    );
    server.http.call(CHAT, &body).await;
    assert_eq!(fetches.load(Ordering::Relaxed), 2);
}

#[tokio::test]
async fn a_stored_response_keeps_its_images_and_a_tool_may_return_one() {
    let (server, url) = (Server::serve(tiny_vlm(), "").await, data_url(&file("plain.png")));
    let image = json!({"type": "input_image", "image_url": url, "detail": "auto"});
    let input = json!([
        {"role": "user", "content": [image]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [image]},
    ]);
    let first = server.http.call(RESPONSES, &json!({"input": input, "max_output_tokens": 1})).await;
    let body =
        json!({"previous_response_id": first["id"], "input": "More", "max_output_tokens": 1});
    let second = server.http.call(RESPONSES, &body).await;
    let cached = second["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(cached + 16 >= first["usage"]["input_tokens"].as_u64().unwrap(), "{second}");

    let path = format!("{RESPONSES}/{}/input_items?order=asc", second["id"].as_str().unwrap());
    let items: Value = server.http.get(&path).send().await.unwrap().json().await.unwrap();
    assert_eq!([&items["data"][0]["content"][0], &items["data"][2]["output"][0]], [&image; 2]);
}
