//! An admin's calls on an executor that, like an encoder's, can neither take new weights nor sleep.

use std::path::Path;
use std::sync::Arc;

use baton_core::Placement;
use baton_engine::{Abort, Broadcasts, DeviceError, TrainerGroup};
use baton_model::Tensors;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{self, update_step::Kind};
use baton_sim::Setup;
use baton_worker::{
    ModelCard, NewWeights, Reloader, STALL_LIMIT_DEFAULT, ServedTensors, WeightsSource,
};
use tonic::Code;

use crate::harness::{Served, request};

#[derive(Debug)]
struct Unread;

impl Reloader for Unread {
    fn first_folder(&self) -> &Path {
        Path::new("first")
    }

    fn stage(&self, _: &WeightsSource, _: Placement) -> Result<NewWeights, String> {
        Err("the folder was read".into())
    }

    fn check_can_join(&self) -> Result<(), String> {
        Ok(())
    }

    fn join(
        &self,
        _: Placement,
        _: &TrainerGroup,
        _: &Abort,
    ) -> Result<Box<dyn Broadcasts>, DeviceError> {
        Err(DeviceError("it has joined".into()))
    }

    fn check_room(&self, _: usize) -> Result<(), String> {
        Ok(())
    }

    fn complete(&self, sent: Tensors, _: ServedTensors) -> Result<Tensors, String> {
        Ok(sent)
    }
}

#[tokio::test]
async fn new_weights_and_sleep_are_refused_before_anything_changes() {
    let card = ModelCard { reloader: Some(Arc::new(Unread)), ..ModelCard::default() };
    let served = Served::with(Setup::new(8).engine().unwrap(), card, STALL_LIMIT_DEFAULT).await;
    let (mut link, mut admin) = (served.link().await, AdminClient::new(served.channel.clone()));

    let stage =
        v1::UpdateStage { model_path: "new".into(), abort_requests: true, ..Default::default() };
    let steps = tokio_stream::once(v1::UpdateStep { kind: Some(Kind::Stage(stage)) });
    let mut progress = admin.update_weights(steps).await.unwrap().into_inner();
    let pause = v1::PauseRequest { sleep_level: 1, ..Default::default() };
    for refusal in [
        progress.message().await.unwrap_err(),
        admin.pause(pause).await.unwrap_err(),
        admin.sleep(v1::SleepRequest { level: 2 }).await.unwrap_err(),
        admin.join_trainer(v1::JoinTrainerRequest::default()).await.unwrap_err(),
    ] {
        assert_eq!(refusal.code(), Code::Unimplemented);
        assert!(refusal.message().starts_with("only a decoder can"), "{refusal}");
    }
    link.submit(1, request(1, 4, 2));
    assert_eq!(link.answer(1).await.completion.tokens.len(), 2);
}
