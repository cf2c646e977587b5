//! The session behind a chat.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use baton_net::Channel;
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::{self, ChatMessage, GenerateRequest, GenerateResponse};
use tokio::time::{sleep, timeout};
use tonic::{Code, Streaming};

use super::ChatArgs;
use super::screen::Screen;
use crate::client::refusal;

/// A session is busy for a moment after a stopped turn, and for some seconds after its gateway died.
const BUSY_LIMIT: Duration = Duration::from_secs(15);
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Conversation {
    args: ChatArgs,
    channel: Channel,
    session_id: String,
    pub turns: u32,
}

impl Conversation {
    pub async fn open(args: ChatArgs) -> Result<Self> {
        let probe = async |channel: Channel| {
            let mut inference = InferenceClient::new(channel.clone());
            inference.list_models(v1::ListModelsRequest {}).await.map(|_| channel)
        };
        let channel = args.gateway.ask(probe).await?;
        let session_id = args.session.clone().unwrap_or_default();
        let mut conversation = Self { args, channel, session_id, turns: 0 };
        conversation.open_session().await?;
        Ok(conversation)
    }

    fn sessions(&self) -> SessionsClient<Channel> {
        SessionsClient::new(self.channel.clone())
    }

    async fn open_session(&mut self) -> Result<()> {
        let request = v1::OpenSessionRequest { session_id: self.session_id.clone() };
        let opened = self.sessions().open_session(request).await.map_err(refusal)?.into_inner();
        (self.session_id, self.turns) = (opened.session_id, opened.turn_count);
        Ok(())
    }

    async fn close_session(&self) -> Result<()> {
        let request = v1::CloseSessionRequest { session_id: self.session_id.clone() };
        self.sessions().close_session(request).await.map(drop).map_err(refusal)
    }

    /// Works on a session that has expired, too.
    pub async fn reset(&mut self) -> Result<()> {
        self.close_session().await?;
        self.open_session().await
    }

    /// Deletes the session unless the user named it. One that is left behind expires.
    pub async fn close(self) {
        if self.args.session.is_none() {
            timeout(CLOSE_TIMEOUT, self.close_session()).await.ok();
        }
    }

    /// Runs a turn, and says whether its answer was cut short. Dropping the future cancels it.
    pub async fn say(&mut self, text: &str, mut screen: Screen) -> Result<bool> {
        let mut answer = self.start(self.request(text)).await?;
        let mut was_cut = false;
        while let Some(part) = answer.message().await.map_err(refusal)? {
            screen.reasoning(&part.reasoning)?;
            screen.answer(&part.text)?;
            was_cut = part.finish_reason() == v1::FinishReason::Length;
        }
        self.turns += 1;
        Ok(was_cut)
    }

    async fn start(&self, request: GenerateRequest) -> Result<Streaming<GenerateResponse>> {
        let (mut inference, began) = (InferenceClient::new(self.channel.clone()), Instant::now());
        loop {
            let status = match inference.generate(request.clone()).await {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) => status,
            };
            match status.code() {
                Code::Aborted if began.elapsed() < BUSY_LIMIT => sleep(BUSY_PAUSE).await,
                Code::NotFound if status.message().contains(&self.session_id) => {
                    bail!("{}; /reset starts a new one", refusal(status))
                }
                _ => return Err(refusal(status)),
            }
        }
    }

    fn request(&self, text: &str) -> GenerateRequest {
        let ChatArgs { model, system_prompt, max_tokens, temperature, .. } = &self.args;
        let message = |role: &str, content: &str| ChatMessage {
            role: role.into(),
            content: content.into(),
            ..Default::default()
        };
        let system = system_prompt.iter().filter(|_| self.turns == 0);
        let messages = system.map(|it| message("system", it)).chain([message("user", text)]);
        let chat = v1::Chat { messages: messages.collect(), ..Default::default() };
        GenerateRequest {
            model: model.clone().unwrap_or_default(),
            session_id: self.session_id.clone(),
            input: Some(Input::Chat(chat)),
            max_tokens: *max_tokens,
            sampling: Some(v1::Sampling { temperature: *temperature, ..Default::default() }),
            ..Default::default()
        }
    }
}
