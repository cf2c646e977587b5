//! `/update_weights_from_disk` on `baton serve`.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use baton_conformance::{save_checkpoint, save_partly_trained};
use baton_proto::v1::{GenerateRequest, OpenSessionRequest};
use baton_tests::crowd::{Crowd, while_it_runs};
use baton_tests::grpc::greedy;
use baton_tests::http::CHAT;
use baton_tests::models::{Variant, fixture, tiny};
use baton_tests::speculation::{ACCEPTED, drafters, pinned};
use baton_tests::{Server, assert_contains, merged, root};
use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn answers_are_a_fresh_starts_with_drafters_shards_and_ranks() {
    let drafting = drafters().into_iter().map(|it| (it.target, pinned(&it.config)));
    let others = [
        ("qwen3.5", "--tensor-parallel-size 2"),
        ("mixtral", "--data-parallel-size 2 --enable-expert-parallel"),
    ];
    for (model, flags) in drafting.chain(others.map(|(model, flags)| (model, flags.into()))) {
        let (new, request) = (checkpoint(fixture(model), 1), request(1, 20));
        let flags = format!("{SECRETS} --threads 1 {flags}");
        let (server, want) =
            tokio::join!(Server::serve(fixture(model), &flags), fresh_answer(&new, &request));
        let old = answer(&server, &request).await;
        assert!(old[0] != want[0] && old[1] != want[1]);

        assert_eq!(update(&server, &new).await["fingerprint"], want[1], "{flags}");
        assert_eq!(answer(&server, &request).await, want, "{flags}");
        update(&server, fixture(model)).await;
        assert_eq!(answer(&server, &request).await, old, "{flags}");
        assert_eq!(server.http.metric("baton_weight_updates_total").await, 2.0);
    }
}

#[tokio::test]
async fn a_drafter_is_read_again_and_must_keep_its_shape() {
    let (new, drafter, request) = (checkpoint(tiny(), 1), checkpoint(tiny(), 15), request(1, 300));
    let flags = format!("{SECRETS} --threads 1 {}", pinned(&json!({"model": drafter.path()})));
    let (server, want) = tokio::join!(Server::serve(tiny(), &flags), fresh_answer(&new, &request));
    let rejected_drafts = async || {
        let so_far = async || {
            server.wait_until_idle().await;
            server.http.metric("baton_speculative_draft_tokens_total").await
                - server.http.metric(ACCEPTED).await
        };
        let before = so_far().await;
        assert!(answer(&server, &request).await == want);
        so_far().await - before
    };
    update(&server, &new).await;
    assert!(rejected_drafts().await > 0.0);

    // A drafter that is its target is always right. Its files are not read after the call.
    save_checkpoint(&tiny(), drafter.path(), 1);
    update(&server, &new).await;
    fs::write(drafter.path().join("model.safetensors"), b"").unwrap();
    assert_eq!(rejected_drafts().await, 0.0);

    save_checkpoint(&fixture("qwen3"), drafter.path(), 0);
    let (status, report) = try_update(&server, tiny()).await;
    assert_eq!(status, 400, "{report}");
    assert_contains(report["message"].as_str().unwrap(), "layers, heads and context");
    assert_eq!(rejected_drafts().await, 0.0);
}

#[tokio::test]
async fn no_page_of_the_old_weights_is_used_from_any_tier() {
    let (new, disk) = (checkpoint(tiny(), 1), tempfile::tempdir().unwrap());
    let tiers = format!("--kv-offloading-size 0.1 --kv-offloading-dir {}", disk.path().display());
    let flags = format!("{SECRETS} --kv-cache-tokens 1024 --max-model-len 256 {tiers}");
    let (server, fresh) = tokio::join!(Server::serve(tiny(), &flags), Server::serve(&new, ""));
    for _ in 0..2 {
        for seed in 0..8 {
            assert_eq!(cached_tokens(&server, seed).await, 0);
        }
        assert!(cached_tokens(&server, 0).await > 0, "the tiers work");
        update(&server, &new).await;
    }
    assert_eq!(answer(&server, &request(0, 9)).await, answer(&fresh, &request(0, 9)).await);
}

#[tokio::test]
async fn routed_experts_and_processed_logprobs_are_a_fresh_starts() {
    let (model, request) = (fixture("mixtral"), request(1, 9));
    let new = checkpoint(&model, 15);
    let flags =
        format!("{SECRETS} --enable-return-routed-experts --logprobs-mode processed_logprobs");
    let (server, fresh) = tokio::join!(Server::serve(&model, &flags), Server::serve(&new, &flags));
    let (old, want) = (answer(&server, &request).await, answer(&fresh, &request).await);
    assert!(old[0][0]["routed_experts"] != want[0][0]["routed_experts"]);
    update(&server, &new).await;
    // The second answer has its prompt's experts from the cache.
    for _ in 0..2 {
        assert_eq!(answer(&server, &request).await, want);
    }
}

#[tokio::test]
async fn a_running_answer_ends_on_the_old_weights_and_a_new_one_waits_for_the_new() {
    let (new, long, short) = (checkpoint(tiny(), 1), request(1, LONG), request(2, 9));
    let (server, old, want) = tokio::join!(
        Server::serve(tiny(), SECRETS),
        fresh_answer(tiny(), &long),
        fresh_answer(&new, &short)
    );
    let running = while_it_runs(&server, answer(&server, &long), async |crowd| {
        let meanwhile = async {
            server.wait_for_metric(PAUSED, 1.0).await;
            assert_eq!(try_update(&server, &new).await.0, 409);
            let leave = async {
                server.wait_for_metric(HELD, 1.0).await;
                drop(crowd);
            };
            assert_eq!(tokio::join!(answer(&server, &short), leave).0, want);
        };
        tokio::join!(update(&server, &new), meanwhile);
    });
    assert!(running.await == old);

    let resumed = merged(short, json!({"fingerprint": old[1]}));
    check_unavailable(&server, &resumed, "version").await;
}

#[tokio::test]
async fn running_answers_can_be_aborted_and_the_server_left_paused() {
    let (new, long, short) = (checkpoint(tiny(), 1), request(1, LONG), request(1, 9));
    let (server, want) = tokio::join!(Server::serve(tiny(), SECRETS), fresh_answer(&new, &short));
    while_it_runs(&server, check_unavailable(&server, &long, "aborted"), async |_crowd| {
        let body =
            json!({"model_path": new.path(), "abort_all_requests": true, "keep_pause": true});
        assert_eq!(try_post(&server, UPDATE, body).await.0, 200);
    })
    .await;
    assert_eq!(server.http.metric(PAUSED).await, 1.0);
    post(&server, "/resume").await;
    assert_eq!(answer(&server, &short).await, want);
}

#[tokio::test]
async fn answers_that_a_pause_or_a_sleep_has_kept_can_be_aborted() {
    let (new, long, short) = (checkpoint(tiny(), 1), request(1, LONG), request(1, 9));
    let (server, want) = tokio::join!(Server::serve(tiny(), SECRETS), fresh_answer(&new, &short));
    for keep in ["/pause?mode=keep", "/sleep?level=2&mode=keep"] {
        while_it_runs(&server, check_unavailable(&server, &long, "aborted"), async |_crowd| {
            post(&server, keep).await;
            let body = json!({"model_path": new.path(), "abort_all_requests": true});
            assert_eq!(try_post(&server, UPDATE, body).await.0, 200);
        })
        .await;
        assert_eq!(post(&server, "/wake_up").await["status"], "awake");
        assert_eq!(answer(&server, &short).await, want);
    }
}

#[tokio::test]
async fn a_caller_who_hangs_up_before_the_change_calls_it_off() {
    let (server, new) = (Server::serve(tiny(), SECRETS).await, checkpoint(tiny(), 1));
    let old = answer(&server, &request(2, 9)).await;
    let _crowd = Crowd::on(&server, None).await;
    server.wait_for_load(Crowd::SIZE, 0).await;
    tokio::select! {
        report = update(&server, &new) => panic!("it has not waited: {report}"),
        () = server.wait_for_metric(PAUSED, 1.0) => {}
    }
    assert_eq!(answer(&server, &request(2, 9)).await, old);
    server.wait_for_load(Crowd::SIZE, 0).await;
    assert_eq!(server.http.metric("baton_weight_updates_total").await, 0.0);
}

#[tokio::test]
async fn a_bad_folder_is_refused_and_changes_nothing() {
    let (server, new) = (Server::serve(tiny(), SECRETS).await, checkpoint(tiny(), 1));
    let want = answer(&server, &request(1, 9)).await;
    let weights = fs::read(new.path().join("model.safetensors")).unwrap();
    let with_file = |name: &str, contents: &[u8]| {
        let folder = Variant::of(&new);
        folder.write(name, contents);
        folder
    };
    let with_edit = |name: &str, pointer: &str, value: Value| {
        let folder = Variant::of(&new);
        folder.edit(name, |json| *json.pointer_mut(pointer).unwrap() = value);
        folder
    };
    let other_shapes = fs::read(fixture("ragged").join("model.safetensors")).unwrap();
    let ending_in = |value: [u8; 2]| [&weights[..weights.len() - 2], &value].concat();
    let [nan, infinity] = [0x7fc0, 0x7f80].map(|bf16: u16| ending_in(bf16.to_le_bytes()));
    let resharded = with_file("shard.safetensors", &ending_in([0, 0]));
    let index = json!({"weight_map": {"model.norm.weight": "shard.safetensors"}});
    resharded.write("model.safetensors.index.json", index.to_string().as_bytes());
    for (folder, message) in [
        (with_file("model.safetensors", &nan), "is not finite"),
        (with_file("model.safetensors", &infinity), "is not finite"),
        (resharded, "remove the older weights"),
        (with_file("model.safetensors", &weights[..weights.len() - 1]), "model.safetensors"),
        (with_file("model.safetensors", b""), "model.safetensors"),
        (with_file("model.safetensors", &other_shapes), "config.json needs [320, 64]"),
        (with_file("config.json", b"{"), "config.json"),
        (with_edit("config.json", "/rope_theta", json!(500)), "the architecture"),
        (with_edit("config.json", "/eos_token_id", json!(3)), "stop tokens"),
        (with_edit("tokenizer.json", "/added_tokens/0/content", json!("<a>")), "the tokenizer"),
        (with_edit("tokenizer.json", "/pre_tokenizer/use_regex", json!(false)), "remove this file"),
        (with_file("chat_template.jinja", b"{{ messages }}"), "the chat template"),
        (Variant::of(fixture("qwen3")), "the architecture"),
        (Variant::of(tempfile::tempdir().unwrap()), "config.json"),
    ] {
        let (status, report) = try_update(&server, &folder).await;
        assert_eq!((status, &report["success"]), (400, &json!(false)), "{message}: {report}");
        assert_contains(report["message"].as_str().unwrap(), message);
    }
    for (body, message) in [
        (json!({}), "model_path"),
        (json!({"model_path": ""}), "model_path"),
        (json!({"model_path": new.path().join("none")}), "is not a folder"),
        (json!({"model_path": new.path(), "load_format": "pt"}), "load_format"),
    ] {
        let (status, report) = try_post(&server, UPDATE, body).await;
        assert_eq!(status, 400, "{report}");
        assert_contains(report["error"]["message"].as_str().unwrap(), message);
    }
    assert!(cached_tokens(&server, 1).await > 0);
    assert_eq!(answer(&server, &request(1, 9)).await, want);
}

#[tokio::test]
async fn a_trainer_may_spell_the_small_files_anew_or_leave_the_tokenizer_out() {
    let (server, new) = (Server::serve(tiny(), SECRETS).await, checkpoint(tiny(), 1));
    let open = OpenSessionRequest { session_id: "chat".into() };
    server.grpc.sessions().open_session(open).await.unwrap();
    let turn = GenerateRequest { session_id: "chat".into(), ..greedy("Once", 2) };
    server.grpc.generate(turn.clone()).await.unwrap();

    let respelled = Variant::of(&new);
    respelled.edit("config.json", |config| config["use_cache"] = false.into());
    respelled.edit("tokenizer.json", |it| {
        it["truncation"] = json!({"max_length": 2,
        "direction": "Right", "strategy": "LongestFirst", "stride": 0});
        it["post_processor"] = json!({"type": "TemplateProcessing", "special_tokens": {},
            "single": [{"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}]});
        it["decoder"]["use_regex"] = false.into();
        it["pre_tokenizer"]["trim_offsets"] = false.into();
    });
    let want = fresh_answer(&respelled, &request(1, 9)).await;
    update(&server, &respelled).await;
    assert_eq!(answer(&server, &request(1, 9)).await, want);
    server.grpc.generate(turn).await.expect("the session goes on");

    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(new.path().join(name)).unwrap();
    }
    update(&server, &new).await;
    assert_eq!(answer(&server, &request(1, 9)).await[0], want[0]);
}

#[tokio::test]
async fn a_trainer_may_overwrite_the_served_folder_even_during_an_update() {
    let (folder, request) = (checkpoint(tiny(), 0), request(1, 9));
    let server = Server::serve(&folder, SECRETS).await;
    let mut wants = vec![answer(&server, &request).await];
    for step in 1..3 {
        save_checkpoint(&tiny(), folder.path(), step);
        assert_eq!(&answer(&server, &request).await, wants.last().unwrap());
        update(&server, &folder).await;
        wants.push(fresh_answer(&folder, &request).await);
        assert_eq!(&answer(&server, &request).await, wants.last().unwrap());
    }

    let path = folder.path().to_owned();
    let trainer = tokio::task::spawn_blocking(move || {
        (0..300).for_each(|step: u32| save_checkpoint(&tiny(), &path, (step % 3) as u8));
    });
    loop {
        let is_last = trainer.is_finished();
        let (status, report) = try_update(&server, &folder).await;
        assert!(status == 200 || status == 400 && !is_last, "{report}");
        assert!(wants.contains(&answer(&server, &request).await));
        if is_last {
            break;
        }
    }
}

fn image_chat() -> Value {
    let image =
        STANDARD.encode(fs::read(root().join("crates/media/tests/files/plain.png")).unwrap());
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{image}")}});
    json!({"messages": [{"role": "user", "content": [image]}], "max_tokens": 4, "temperature": 0,
        "logprobs": true})
}

#[tokio::test]
async fn a_new_tower_alone_changes_the_fingerprint_of_answers_about_images() {
    let model = fixture("images/smolvlm");
    let (served, new) = (checkpoint(&model, 0), tempfile::tempdir().unwrap());
    save_partly_trained(&model, new.path(), 1, "vision_model");
    let (server, first, fresh) = tokio::join!(
        Server::serve(&served, SECRETS),
        Server::serve(&model, ""),
        Server::serve(&new, "")
    );
    let ask = async |server: &Server, fingerprint: &Value| {
        let body = merged(image_chat(), json!({"fingerprint": fingerprint}));
        let mut reply = server.http.call(CHAT, &body).await;
        ["choices", "system_fingerprint"].map(|field| reply[field].take())
    };
    let (old, want) = (ask(&first, &Value::Null).await, ask(&fresh, &Value::Null).await);
    assert!(old[0] != want[0] && old[1] != want[1]);
    let text = answer(&server, &request(1, 4)).await;

    // A tower's first image comes when its file is empty, both before an update and after one.
    fs::write(served.path().join("model.safetensors"), b"").unwrap();
    assert_eq!(ask(&server, &old[1]).await, old);
    update(&server, &new).await;
    fs::write(new.path().join("model.safetensors"), b"").unwrap();
    assert_eq!(ask(&server, &want[1]).await, want);

    let larger = Variant::of(&model);
    larger.edit("preprocessor_config.json", |it| it["size"]["longest_edge"] = 128.into());
    let (status, report) = try_update(&server, &larger).await;
    assert_eq!(status, 400, "{report}");
    assert_contains(report["message"].as_str().unwrap(), "the image processor's settings");

    let resumed = merged(image_chat(), json!({"fingerprint": old[1]}));
    assert_eq!(try_post(&server, CHAT, resumed).await.0, 503);
    assert_eq!(answer(&server, &request(1, 4)).await, text);
}

#[tokio::test]
async fn a_vision_tower_and_a_pooling_head_are_replaced_too() {
    for (model, path, body, field) in [
        ("images/smolvlm", CHAT, image_chat(), "choices"),
        ("pooling/qwen3-embedding", "/v1/embeddings", json!({"input": "Once"}), "data"),
    ] {
        let new = checkpoint(fixture(model), 1);
        let (server, fresh) =
            tokio::join!(Server::serve(fixture(model), SECRETS), Server::serve(&new, ""));
        let want = fresh.http.call(path, &body).await[field].take();
        assert_ne!(server.http.call(path, &body).await[field], want);
        update(&server, &new).await;
        assert_eq!(server.http.call(path, &body).await[field], want);
    }
}

#[tokio::test]
async fn a_worker_on_the_cpu_joins_no_trainer() {
    let server = Server::serve(tiny(), SECRETS).await;
    let init =
        |more| json!({"init_info": merged(json!({"rank_offset": 1, "world_size": 2}), more)});
    let id = format!("{}=", "A".repeat(171));
    let lists = json!({"update_info": {"names": ["a"], "dtype_names": [], "shapes": [[1]]}});
    let [join, update] = ["/init_weight_transfer_engine", "/update_weights"];
    for (path, body, want, why) in [
        (join, init(json!({"nccl_unique_id_b64": id})), 501, "NCCL needs a GPU"),
        (join, init(json!({"nccl_unique_id_b64": id, "world_size": 3})), 400, "must be 2"),
        (join, init(json!({"nccl_unique_id_b64": "AAAA"})), 400, "128 bytes"),
        (join, init(json!({})), 400, "master_address is required"),
        ("/start_weight_update", json!({}), 501, "NCCL needs a GPU"),
        (update, lists, 400, "one length"),
        (update, json!({"update_info": {}}), 501, "NCCL needs a GPU"),
        ("/finish_weight_update", json!(null), 501, "NCCL needs a GPU"),
    ] {
        let (status, report) = try_post(&server, path, body).await;
        assert_eq!(status, want, "{path}: {report}");
        assert_contains(report["error"]["message"].as_str().unwrap(), why);
    }
}

#[tokio::test]
async fn an_encoder_refuses_new_weights_and_sleep_but_can_pause() {
    let model = fixture("pooling/roberta");
    let server = Server::serve(&model, SECRETS).await;
    let refusals =
        [try_update(&server, &model).await, try_post(&server, "/sleep", json!({})).await];
    for (status, report) in refusals {
        assert_eq!(status, 501);
        assert_contains(report["message"].as_str().unwrap(), "only a decoder can");
    }
    let body = json!({"input": "Once"});
    let want = server.http.call("/v1/embeddings", &body).await["data"].take();
    post(&server, "/pause").await;
    let resume = async {
        server.wait_for_metric(HELD, 1.0).await;
        post(&server, "/resume").await;
    };
    assert_eq!(tokio::join!(server.http.call("/v1/embeddings", &body), resume).0["data"], want);
}
