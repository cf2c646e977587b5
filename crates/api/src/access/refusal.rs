//! Why a caller is not let in.

use tonic::{Code, Status};

use crate::refusals::{Reason, with_reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error(
        "a worker takes an admin's calls only with a token; give every process a --cluster-token"
    )]
    NoToken,
    #[error("the worker at this address belongs to another --cluster")]
    OtherCluster,
}

impl Refusal {
    pub fn reason(self) -> Reason {
        match self {
            Self::NoCertificate => Reason::NO_CERTIFICATE,
            Self::NoKey => Reason::NO_KEY,
            Self::WrongKey => Reason::WRONG_KEY,
            Self::NotAdmin | Self::NoToken => Reason::NOT_ADMIN,
            Self::WrongToken => Reason::WRONG_TOKEN,
            Self::OtherCluster => Reason::OTHER_CLUSTER,
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::NotAdmin | Refusal::NoToken => Code::PermissionDenied,
            Refusal::OtherCluster => Code::FailedPrecondition,
            _ => Code::Unauthenticated,
        };
        with_reason(Self::new(code, refusal.to_string()), refusal.reason(), None)
    }
}
