//! What a model's folder decides.

use std::fs;
use std::os::unix::fs::symlink;

use baton_tests::http::{CHAT, COMPLETIONS, refusal, texts};
use baton_tests::models::{Variant, fixture, smol, tiny};
use baton_tests::{Server, assert_contains, merged};
use serde_json::{Map, Value, json};

use crate::{COUNTED, ask, count};

#[tokio::test]
async fn a_template_in_its_own_file_gives_the_same_prompt() {
    let moved = Variant::of(smol());
    let template = moved.edit("tokenizer_config.json", |config| {
        config.as_object_mut().unwrap().remove("chat_template").unwrap()
    });
    moved.write("chat_template.jinja", template.as_str().unwrap());

    let server = Server::serve(&moved, "").await;
    let reply = server.http.call(CHAT, &ask("What is the capital of France?", json!({}))).await;
    assert_eq!(reply["usage"]["prompt_tokens"], 37);
    assert_contains(reply["choices"][0]["message"]["content"].as_str().unwrap(), "Paris");
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn files_from_another_editor_in_a_folder_of_links_give_the_same_answer() {
    let plain = Variant::of(fixture("llama3"));
    let template = plain.edit("tokenizer_config.json", |config| config["chat_template"].take());
    plain.write("chat_template.jinja", template.as_str().unwrap());
    plain.write("generation_config.json", r#"{"top_k": 3}"#);
    plain.write("special_tokens_map.json", r#"{"eos_token": "<|im_end|>"}"#);

    let parent = tempfile::tempdir().unwrap();
    let [blobs, edited] = ["the blobs", "my model (copy é)"].map(|name| parent.path().join(name));
    [&blobs, &edited].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    for entry in fs::read_dir(&plain).unwrap().map(Result::unwrap) {
        let (name, mut bytes) =
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        if name.ends_with(".json") {
            let extra = json!({"_edited_by": {"tool": ["x", 1, null]}});
            bytes =
                serde_json::to_vec_pretty(&merged(serde_json::from_slice(&bytes).unwrap(), extra))
                    .unwrap();
        }
        if !name.ends_with(".safetensors") {
            bytes =
                format!("\u{feff}{}", str::from_utf8(&bytes).unwrap().replace('\n', "\r\n")).into();
        }
        fs::write(blobs.join(&name), bytes).unwrap();
        symlink(format!("../the blobs/{name}"), edited.join(name)).unwrap();
    }

    let body =
        ask("One\ntwo", json!({"max_tokens": 20, "temperature": 1, "seed": 7, "logprobs": true}));
    let (plain, edited) = tokio::join!(Server::serve(&plain, ""), Server::serve(&edited, ""));
    let (want, got) = (plain.http.call(CHAT, &body).await, edited.http.call(CHAT, &body).await);
    assert_eq!((&got["choices"], &got["usage"]), (&want["choices"], &want["usage"]));
}

#[tokio::test]
async fn every_end_token_of_the_generation_config_ends_an_answer() {
    let model = Variant::of(smol());
    model.edit("generation_config.json", |config| config["eos_token_id"] = json!([2, 28]));
    let server = Server::serve(&model, "").await;

    let reply = server.http.call(COMPLETIONS, &count(json!({}))).await;
    assert_eq!(reply["choices"][0]["text"], " 6");
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    assert_eq!(reply["usage"]["completion_tokens"], 3);

    assert_eq!(server.http.complete(&count(json!({"ignore_eos": true}))).await, COUNTED);
    let own_stop = count(json!({"ignore_eos": true, "stop_token_ids": [28]}));
    assert_eq!(server.http.complete(&own_stop).await, " 6");
    let reply = server.http.call(COMPLETIONS, &count(json!({"min_tokens": 5}))).await;
    assert!(reply["usage"]["completion_tokens"].as_u64().unwrap() > 5, "{reply}");
}

#[tokio::test]
async fn unset_sampling_fields_come_from_the_generation_config() {
    let model = Variant::of(tiny());
    let config = json!({"do_sample": true, "temperature": 0.6, "top_k": 20});
    model.write("generation_config.json", config.to_string());
    let (configured, plain) = tokio::join!(Server::serve(&model, ""), Server::serve(tiny(), ""));

    let tokens = async |server: &Server, sampling| {
        let body = json!({
            "prompt": "Once", "max_tokens": 400, "ignore_eos": true, "seed": 7, "logprobs": 0,
        });
        let mut reply = server.http.call(COMPLETIONS, &merged(body, sampling)).await;
        reply["choices"][0]["logprobs"]["tokens"].take()
    };
    let mut seen = Vec::new();
    for (asked, meant) in [
        (json!({}), json!({"temperature": 0.6, "top_k": 20})),
        (json!({"temperature": 3}), json!({"temperature": 3, "top_k": 20})),
        (json!({"temperature": 3, "top_k": -1}), json!({"temperature": 3})),
        (json!({"temperature": 0}), json!({"top_k": 1})),
    ] {
        let answer = tokens(&configured, asked).await;
        assert_eq!(answer, tokens(&plain, meant).await);
        assert!(!seen.contains(&answer), "each setting makes a difference");
        seen.push(answer);
    }
}

#[tokio::test]
async fn a_word_level_tokenizer_gives_text_for_every_token() {
    let model = Variant::of(tiny());
    let words: Map<_, _> = (0..320).map(|id| (format!("t{id}"), Value::from(id))).collect();
    let tokenizer = json!({
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "t2"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    });
    model.write("tokenizer.json", tokenizer.to_string());
    model.write("tokenizer_config.json", "{}");
    let server = Server::serve(&model, "").await;

    let body = json!({"prompt": [10, 11], "max_tokens": 40, "ignore_eos": true, "logprobs": 0});
    let events = server.http.stream(COMPLETIONS, &body).await;
    assert!(texts(&events).iter().all(|text| text.starts_with(" t")), "{events:?}");
    assert_eq!(texts(&events).concat().split_whitespace().count(), 40);

    let (status, error) = refusal(server.http.post(CHAT).json(&ask("t5", json!({})))).await;
    assert_eq!(status, 400);
    assert_contains(error["message"].as_str().unwrap(), "no chat template");
}

#[tokio::test]
async fn the_generation_config_suppresses_tokens_and_stops_at_strings() {
    let model = Variant::of(smol());
    // The first two are " Paris" and " located".
    let config = json!({"suppress_tokens": [7042], "begin_suppress_tokens": [3807],
        "stop_strings": [" of"], "num_beams": 4});
    model.write("generation_config.json", config.to_string());
    let server = Server::serve(&model, r#"--override-generation-config {"num_beams":null}"#).await;
    let body = |more| merged(json!({"prompt": "The capital of France is", "temperature": 0}), more);
    // These leave no room among the biases, so a mask has to suppress the token.
    let full = Value::from_iter((10_000..11_024).map(|id| (id.to_string(), 0)));
    for more in [
        json!({"max_tokens": 2}),
        json!({"max_tokens": 2, "logit_bias": full}),
        json!({"max_tokens": 2, "logit_bias": {"7042": 100}}),
        json!({"max_tokens": 8}),
    ] {
        assert_eq!(server.http.complete(&body(more)).await, " the capital");
    }
    let biased = body(json!({"max_tokens": 2, "logit_bias": {"3807": 100}}));
    assert_eq!(server.http.complete(&biased).await, " the located");
}
