//! The workers that a gateway has links to, and the choice among them.
//! Invariant: a choice does no I/O and reads no clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use tonic::transport::Channel;

use crate::link::Link;
use crate::model::Model;
use crate::{Error, ModelCard};

pub struct Member {
    pub model: Arc<Model>,
    pub link: Link,
    /// For calls beside the link.
    pub channel: Channel,
    /// The worker reports that its step loop is stuck.
    pub stalled: bool,
}

#[derive(Default)]
pub struct Fleet {
    /// By the worker's name.
    pub members: BTreeMap<String, Member>,
}

impl Fleet {
    pub fn is_ready(&self) -> bool {
        self.members.values().any(|member| !member.stalled)
    }

    fn models(&self) -> BTreeMap<&str, &Arc<Model>> {
        let models = self.members.values().map(|member| &member.model);
        models.map(|model| (model.card.name.as_str(), model)).collect()
    }

    /// Ordered by name.
    pub fn cards(&self) -> Vec<ModelCard> {
        self.models().into_values().map(|model| model.card.clone()).collect()
    }

    /// The model of that name, or the only one.
    pub fn model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        let unknown = |name, served| Error::UnknownModel { name, served };
        choose(self.models(), "model", name, unknown).cloned()
    }

    /// The worker of that name, or the only one.
    pub fn member(&self, name: Option<&str>) -> Result<&Member, Error> {
        let members = self.members.iter().map(|(name, member)| (name.as_str(), member)).collect();
        choose(members, "worker", name, |name, known| Error::UnknownWorker { name, known })
    }

    /// A link for a request that was prepared for `model`. Its tokens mean nothing to a worker
    /// with another fingerprint, whatever that one calls its model.
    pub fn route(&self, model: &ModelCard) -> Result<Link, Error> {
        let serves = |member: &&Member| !member.stalled && member.model.card == *model;
        let member = self.members.values().find(serves).ok_or(Error::NoWorker)?;
        Ok(member.link.clone())
    }
}

fn choose<T: Copy>(
    choices: BTreeMap<&str, T>,
    field: &'static str,
    name: Option<&str>,
    unknown: impl FnOnce(String, Vec<String>) -> Error,
) -> Result<T, Error> {
    let names = || choices.keys().map(ToString::to_string).collect::<Vec<_>>();
    let &first = choices.values().next().ok_or(Error::NoWorker)?;
    match name {
        Some(name) => choices.get(name).copied().ok_or_else(|| unknown(name.into(), names())),
        None if choices.len() == 1 => Ok(first),
        None => Err(Error::invalid(field, format!("{field} is missing; use one of {:?}", names()))),
    }
}
