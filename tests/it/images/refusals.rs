//! Images that a server does not take.

use std::sync::atomic::Ordering;

use baton_proto::v1::image::Source;
use baton_tests::http::{CHAT, refusal};
use baton_tests::models::tiny;
use baton_tests::{Server, assert_contains};
use serde_json::json;
use tonic::Code;

use super::{QUESTION, chat, data_url, file, message, parts, picture_host, tiny_vlm};
use crate::ask;

/// The status comes before the stream does.
pub async fn check(server: &Server, urls: &[&str], fragment: &str) {
    let body = ask(parts(urls, QUESTION), json!({"stream": true}));
    let (status, error) = refusal(server.http.post(CHAT).json(&body)).await;
    assert_eq!(status, 400, "{error}");
    assert_contains(error["message"].as_str().unwrap(), fragment);
}

/// Only decoding it shows that it is damaged.
pub fn cut_off_png() -> String {
    let png = file("plain.png");
    data_url(&png[..png.len() - 40])
}

#[tokio::test]
async fn a_bad_image_gets_400_with_its_cause() {
    let (host, fetches) = picture_host().await;
    let server = Server::serve(tiny_vlm(), "--limit-mm-per-prompt.image 2").await;
    let mut huge = file("plain.gif");
    huge[6..10].fill(0xff);
    let mut largest = huge.clone();
    largest[6..10].copy_from_slice([8000u16.to_le_bytes(); 2].as_flattened());
    let good = &*data_url(&file("plain.png"));
    for (urls, fragment) in [
        (&[good, &cut_off_png()][..], "image 2 of the conversation cannot be decoded"),
        (&[&data_url(&huge)], "65535 x 65535 pixels"),
        (&[&data_url(b"<svg/>")], "not a PNG, JPEG, WebP or GIF"),
        (&["data:image/png;base64,?!"], "messages[0].content[0].image_url is not valid base64"),
        (&["picture.png"], "not a data:, http: or https: URL"),
        (&[&format!("http://{host}/picture")], "--allowed-media-domains"),
        (&[good; 3], "3 images, but the limit is 2"),
    ] {
        check(&server, urls, fragment).await;
    }
    let server_of_many = Server::serve(tiny_vlm(), "").await;
    check(&server_of_many, &[&*data_url(&largest); 17], "limit of 1024000000 pixels").await;
    assert_eq!(fetches.load(Ordering::Relaxed), 0);

    let sent = message(Source::File(file("plain.png")));
    let (mut beyond, mut system) = (sent.clone(), sent.clone());
    (beyond.images[0].content_offset, system.role) = (1000, "system".into());
    for (message, fragment) in [(beyond, "content_offset"), (system, "role")] {
        let status = server.grpc.generate(chat(vec![message], 1)).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_contains(status.message(), fragment);
    }
    server.grpc.generate(chat(vec![sent], 1)).await.unwrap();
    server.wait_until_idle().await;
}

#[tokio::test]
async fn a_server_of_text_says_that_it_takes_no_images() {
    for (model, flags) in [(tiny(), ""), (tiny_vlm(), "--language-model-only")] {
        let server = Server::serve(model, flags).await;
        check(&server, &[&data_url(&file("plain.png"))], "takes no images").await;
        server.http.call(CHAT, &ask("Hi", json!({"max_tokens": 1}))).await;
    }
}
