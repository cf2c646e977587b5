//! Sessions: the pipeline with a history in front of each request and a commit behind it.
//! Invariant: a turn is the stateless request with the whole history, and nothing more.

mod history;
mod record;
mod reply;
#[cfg(test)]
mod tests;
mod turn;

use std::sync::Arc;
use std::time::Duration;

use baton_core::TokenId;
use baton_sessions::{Begun, ID_BYTES_MAX, Responses, Session, SessionKey, Store, Witness};

pub use self::record::{restore_answer, restore_message};
pub use self::reply::{Opening, Reply};
use crate::{Choices, Error, Fanout, Gateway, GenerateRequest, Tenant};

/// Where a request belongs. With neither id it is stateless.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub session_id: Option<String>,
    /// Makes a retry safe: a committed turn of this name is sent again, not computed again.
    pub turn_id: Option<String>,
}

/// A gateway and the store of its sessions.
#[derive(Clone)]
pub struct Sessions {
    gateway: Gateway,
    store: Arc<Store>,
    witness: Witness,
}

impl Sessions {
    pub fn new(gateway: Gateway, store: Arc<Store>) -> Self {
        Self { gateway, store, witness: Witness::default() }
    }

    /// The same, with only the sessions of `tenant` in sight, and its requests made as that tenant's.
    pub fn for_tenant(&self, tenant: Arc<Tenant>) -> Self {
        Self { gateway: self.gateway.for_tenant(tenant), ..self.clone() }
    }

    /// The same, and a future that resolves once these have been dropped and each turn that was
    /// begun through them has let go of its session.
    pub fn witnessed(self) -> (Self, impl Future<Output = ()> + Send + use<>) {
        let (witness, gone) = Witness::new();
        (Self { witness, ..self }, gone)
    }

    pub fn gateway(&self) -> &Gateway {
        &self.gateway
    }

    /// It has the sessions of all tenants, so it is for admins.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The tenant's stored responses.
    pub fn responses(&self) -> Responses<'_> {
        self.store.responses(&self.gateway.tenant().name)
    }

    /// Makes the session unless it exists, and returns its id and how many turns it has.
    pub async fn open(&self, id: Option<String>) -> Result<(String, u32), Error> {
        let key = self.new_key("session_id", id)?;
        let turns = self.store.open(&key).await?;
        Ok((key.id, turns))
    }

    pub async fn get(&self, id: &str) -> Result<Session, Error> {
        Ok(self.store.get(&self.key("session_id", id)?).await?)
    }

    /// Every token of a session that was given text or tokens.
    pub async fn tokens(&self, id: &str) -> Result<Vec<TokenId>, Error> {
        Ok(history::tokens(&self.get(id).await?.turns)?.0)
    }

    /// Makes or empties the session, which from now on expires after `ttl` without a turn.
    pub async fn restart(&self, id: &str, ttl: Duration) -> Result<(), Error> {
        Ok(self.store.restart(&self.key("session_id", id)?, ttl).await?)
    }

    /// Copies the first `turns` turns, or all, and returns the copy's id and how many it has.
    pub async fn fork(
        &self,
        id: &str,
        turns: Option<u32>,
        new_id: Option<String>,
    ) -> Result<(String, u32), Error> {
        let (source, copy) = (self.key("session_id", id)?, self.new_key("new_session_id", new_id)?);
        let turns = self.store.fork(&source, turns, &copy).await?;
        Ok((copy.id, turns))
    }

    /// Cancels the running turn, on whichever gateway it is, and empties the session.
    pub async fn reset(&self, id: &str) -> Result<(), Error> {
        Ok(self.store.reset(&self.key("session_id", id)?).await?)
    }

    /// Cancels the running turn, on whichever gateway it is, and deletes the session if it exists.
    pub async fn close(&self, id: &str) -> Result<(), Error> {
        Ok(self.store.close(&self.key("session_id", id)?).await?)
    }

    /// Like [`Gateway::generate_choices`]. A turn has one.
    pub async fn generate_choices(
        &self,
        place: Place,
        request: GenerateRequest,
        fanout: Fanout,
    ) -> Result<Choices, Error> {
        if place.session_id.is_none() && place.turn_id.is_none() {
            return Ok(self.gateway.generate_choices(request, fanout).await?.1);
        }
        if !fanout.is_single() || request.echo {
            let message = "a turn of a session has one prompt, one answer and no echo; remove n, \
                           prompts and echo, or session_id";
            return Err(Error::invalid("session_id", message));
        }
        Ok(self.generate(place, request).await?.into())
    }

    /// Like [`Gateway::generate`]. A turn is committed before the chunk with its `finish` is given.
    pub async fn generate(&self, place: Place, request: GenerateRequest) -> Result<Reply, Error> {
        let (id, turn_id) = match (place.session_id, place.turn_id) {
            (None, None) => return self.gateway.generate(request).await.map(Reply::from),
            (None, Some(_)) => {
                return Err(Error::invalid("turn_id", "turn_id names a turn; set session_id too"));
            }
            (Some(id), turn_id) => (id, turn_id),
        };
        turn_id.as_deref().map_or(Ok(()), |id| check_id("turn_id", id))?;
        let key = self.key("session_id", &id)?;
        let request = GenerateRequest { affinity_key: Some(key.to_string()), ..request };
        match self.store.begin_witnessed(&key, turn_id.as_deref(), &self.witness).await? {
            Begun::New(open) => {
                turn::run(&self.gateway, open, turn_id.unwrap_or_default(), request).await
            }
            Begun::Committed { earlier, turn } => {
                turn::replay(&self.gateway, &earlier, *turn, request).await
            }
        }
    }

    fn key(&self, field: &'static str, id: &str) -> Result<SessionKey, Error> {
        check_id(field, id).map(|()| SessionKey::new(&self.gateway.tenant().name, id))
    }

    fn new_key(&self, field: &'static str, id: Option<String>) -> Result<SessionKey, Error> {
        let random = || Ok(SessionKey::random(&self.gateway.tenant().name));
        id.map_or_else(random, |id| self.key(field, &id))
    }
}

fn check_id(field: &'static str, id: &str) -> Result<(), Error> {
    match id.len() {
        1..=ID_BYTES_MAX => Ok(()),
        bytes => {
            let message = format!("{field} has {bytes} bytes; it must have 1 to {ID_BYTES_MAX}");
            Err(Error::invalid(field, message))
        }
    }
}
