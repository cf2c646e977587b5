//! Where the user's lines come from.

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};
use tokio::task::block_in_place;

const PROMPT: &str = "> ";

pub enum Input {
    Editor(Box<DefaultEditor>),
    Pipe(Lines<BufReader<Stdin>>),
}

impl Input {
    /// The prompt goes to the terminal even when the answers go to a file.
    pub fn editor() -> Result<Self> {
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm);
        Ok(Self::Editor(Box::new(DefaultEditor::with_config(config.build())?)))
    }

    pub fn pipe() -> Self {
        Self::Pipe(BufReader::new(stdin()).lines())
    }

    /// The next line that is not blank, or `None` when the user is done.
    pub async fn next(&mut self) -> Result<Option<String>> {
        loop {
            match self.read().await.context("cannot read the input")? {
                Some(line) if line.trim().is_empty() => {}
                line => return Ok(line.filter(|line| line.trim() != "/exit")),
            }
        }
    }

    async fn read(&mut self) -> Result<Option<String>> {
        match self {
            Self::Pipe(lines) => Ok(lines.next_line().await?),
            Self::Editor(editor) => match block_in_place(|| editor.readline(PROMPT)) {
                Ok(line) => Ok(Some(line)),
                // As in a shell, Ctrl-C drops the line.
                Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
                Err(ReadlineError::Eof) => Ok(None),
                Err(error) => Err(error.into()),
            },
        }
    }
}
