//! Requests whose answer waits for their images.

use baton_core::Request;
use baton_proto::v1::GatewayFrame;
use baton_sim::Setup;
use baton_vision::{Filter, ImageProcessor, Layout, Markers};
use baton_worker::{ImageSettings, ModelCard, STALL_LIMIT_DEFAULT};
use tokio::time::timeout;
use tonic::Code;

use crate::harness::{DEADLINE, Served, request};

const PNG: &[u8] = include_bytes!("../../../media/tests/files/plain.png");

fn processor() -> ImageProcessor {
    let [template, placeholder, before, after, tower] = Default::default();
    let markers = Markers { template, placeholder, before, after };
    let (layout, filter) = (Layout::Fixed { side: 8 }, Filter::Bilinear);
    ImageProcessor { layout, filter, token_side: 4, token_id: 7, markers, tower }
}

/// With the placeholders of one image.
fn showing(files: &[&[u8]]) -> Request {
    let images = files.iter().map(|&file| processor().image(file.into(), 0, 0)).collect();
    Request { images, ..request(7, 4, 1) }
}

async fn served(max_images: Option<u32>) -> Served {
    let images = max_images.map(|max_images| ImageSettings { processor: processor(), max_images });
    let card = ModelCard { images, ..ModelCard::default() };
    Served::with(Setup::new(8).engine().unwrap(), card, STALL_LIMIT_DEFAULT).await
}

#[tokio::test]
async fn a_worker_checks_what_its_gateway_should_have() {
    for (max_images, files, fragment) in [
        (None, &[PNG][..], "takes no images"),
        (Some(1), &[PNG, PNG], "the limit is 1"),
        (Some(2), &[PNG, PNG], "its images need 8"),
        (Some(2), &[PNG, b"text"], "image 2 of the conversation is not a PNG"),
    ] {
        let served = served(max_images).await;
        let mut link = served.link().await;
        link.submit(1, showing(files));
        let failure = link.answer(1).await.failure.unwrap();
        assert_eq!(failure.code(), Code::InvalidArgument);
        assert!(failure.message().contains(fragment), "{failure}");
    }
}

/// The link's harness fails if a request has an output after its end.
#[tokio::test]
async fn a_request_that_is_cancelled_during_decoding_ends_once() {
    let served = served(Some(100)).await;
    let mut link = served.link().await;
    for id in 0..10 {
        link.submit(id, showing(&[PNG; 100]));
        link.send(GatewayFrame::cancel(id));
    }
    link.read_until(|link| link.answers.len() == 10).await;
    let mut codes = link.answers.values().map(|answer| answer.failure.as_ref().unwrap().code());
    assert!(codes.any(|code| code == Code::Cancelled));

    link.submit(10, request(1, 4, 1));
    assert_eq!(link.answer(10).await.completion.tokens.len(), 1);
    served.worker.start_drain();
    timeout(DEADLINE, served.worker.drained()).await.unwrap();
}
