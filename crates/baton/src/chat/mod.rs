//! `baton chat`: a conversation in a terminal or through a pipe. The gateway keeps its history.

mod conversation;
mod input;
mod screen;

use std::io::{self, IsTerminal};

use anyhow::{Result, bail};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use self::conversation::Conversation;
use self::input::Input;
use self::screen::Screen;
use crate::client::UrlArgs;

const HELP: &str = "/reset forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D ends.";

#[derive(Debug, Args)]
pub struct ChatArgs {
    #[command(flatten)]
    gateway: UrlArgs,

    /// The model to talk to [default: the only one]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,

    /// A session to open or continue, which is kept afterwards [default: a temporary one]
    #[arg(long, value_name = "ID")]
    session: Option<String>,

    /// A system message to begin the conversation with
    #[arg(long, value_name = "TEXT", alias = "system")]
    system_prompt: Option<String>,

    /// The most tokens in an answer [default: to the end of the context]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<u32>,

    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "NUMBER")]
    temperature: Option<f32>,
}

pub async fn run(args: ChatArgs) -> Result<()> {
    let mut conversation = Conversation::open(args).await?;
    let outcome = match io::stdin().is_terminal() {
        true => with_person(&mut conversation).await,
        false => with_pipe(&mut conversation).await,
    };
    conversation.close().await;
    match outcome {
        Err(error) if screen::is_closed(&error) => Ok(()),
        outcome => outcome,
    }
}

/// A turn that fails or is stopped leaves the conversation as it was, and the person goes on.
async fn with_person(conversation: &mut Conversation) -> Result<()> {
    eprintln!("{HELP}");
    if conversation.turns > 0 {
        eprintln!("Continuing after turn {}.", conversation.turns);
    }
    let mut input = Input::editor()?;
    while let Some(line) = input.next().await? {
        // Made anew, so that it has heard no earlier Ctrl-C.
        let mut interrupts = signal(SignalKind::interrupt())?;
        let outcome = tokio::select! {
            outcome = respond(conversation, &line) => Some(outcome),
            _ = interrupts.recv() => None,
        };
        match outcome {
            Some(Ok(())) => {}
            Some(Err(error)) if screen::is_closed(&error) => return Err(error),
            Some(Err(error)) => eprintln!("error: {error:#}"),
            None => eprintln!("[stopped; this turn is forgotten]"),
        }
        eprintln!();
    }
    Ok(())
}

/// Later lines may build on an answer, so the first failure is the end.
async fn with_pipe(conversation: &mut Conversation) -> Result<()> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let converse = async {
        let mut input = Input::pipe();
        while let Some(line) = input.next().await? {
            respond(conversation, &line).await?;
        }
        Ok(())
    };
    tokio::select! {
        outcome = converse => outcome,
        _ = interrupts.recv() => bail!("interrupted"),
    }
}

async fn respond(conversation: &mut Conversation, line: &str) -> Result<()> {
    match line.trim() {
        "/help" => eprintln!("{HELP}"),
        "/reset" => {
            conversation.reset().await?;
            eprintln!("[the conversation is empty]");
        }
        _ => {
            let was_cut = conversation.say(line, Screen::default()).await?;
            if was_cut {
                eprintln!("[the answer reached --max-tokens or the end of the context]");
            }
        }
    }
    Ok(())
}
