//! Why a caller is not let in, and how often that has happened.

use std::collections::HashMap;
use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use tonic::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("this port needs a client certificate")]
    NoCertificate,
    #[error(
        "this server needs an API key; send it as the header \"authorization: Bearer KEY\" or \
         \"x-api-key: KEY\""
    )]
    NoKey,
    #[error("the API key is wrong, or has been revoked")]
    WrongKey,
    #[error("this call needs an admin key; the server takes one as --admin-key")]
    NotAdmin,
    #[error("the cluster token is missing or wrong; give every process the same --cluster-token")]
    WrongToken,
    #[error("the worker at this address belongs to another --cluster")]
    OtherCluster,
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let message = refusal.to_string();
        match refusal {
            Refusal::NotAdmin => Self::permission_denied(message),
            Refusal::OtherCluster => Self::failed_precondition(message),
            _ => Self::unauthenticated(message),
        }
    }
}

const REASONS: [(Refusal, &str); 6] = [
    (Refusal::NoCertificate, "no_certificate"),
    (Refusal::NoKey, "no_key"),
    (Refusal::WrongKey, "wrong_key"),
    (Refusal::NotAdmin, "not_admin"),
    (Refusal::WrongToken, "wrong_token"),
    (Refusal::OtherCluster, "other_cluster"),
];

/// A count for each reason. Clones share them.
#[derive(Clone, Default)]
pub struct Refusals(Arc<HashMap<Refusal, Counter>>);

impl Refusals {
    /// Each series is there from the start, so that the first refusal shows as a rise.
    pub fn register(registry: &mut Registry) -> Self {
        let all = Family::<[(&str, &str); 1], Counter>::default();
        let counters =
            REASONS.map(|(it, name)| (it, all.get_or_create(&[("reason", name)]).clone()));
        let help = "Calls refused for their key, token or certificate";
        registry.register("baton_callers_refused", help, all);
        Self(Arc::new(counters.into()))
    }

    pub(super) fn count(&self, refusal: Refusal) {
        self.0.get(&refusal).map(Counter::inc);
    }
}
