//! Where each record lives. The layout is part of the stored format.
//!
//! Keys are below `/baton/CLUSTER/sessions/` in etcd, and have no prefix in a file. The values are
//! the messages of `stored.proto`.
//!
//! - `heads/TENANT/ID`: a session's `Head`.
//! - `heads/TENANT/responses/ID`: a stored response's `Head`.
//! - `logs/LOG/INDEX`: a chunk of the log that a head names.
//! - `children/ID/CHILD`: empty; the response `CHILD` follows the response `ID`.
//! - `children/ID/`: empty; written again with each new child.
//! - `drafts/LOG`: a `Draft`, for a log that has no head yet.
//! - `accounts/NN` and `usage/TENANT/NN`: an `Account`, and a tenant's `Usage` of it.
//! - `locks/TENANT/ID`: empty; held by the running turn.
//! - `receipts/RANDOM`: empty; shows that a transaction took effect.
//! - `sweeper`: empty; held by the gateway that sweeps in this interval.
//!
//! A session's format is version 2 if it has tool calls or reasoning, and otherwise 1. A response's
//! is 3. A record of a newer version is refused, and never swept or overwritten.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The longest id of a session or a turn.
pub const ID_BYTES_MAX: usize = 256;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// Names a session. Those of different tenants have nothing to do with each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionKey {
    pub tenant: String,
    pub id: String,
}

impl SessionKey {
    pub fn new(tenant: impl Into<String>, id: impl Into<String>) -> Self {
        Self { tenant: tenant.into(), id: id.into() }
    }

    /// A session that nobody can guess.
    pub fn random(tenant: impl Into<String>) -> Self {
        Self::new(tenant, random_name())
    }
}

/// `TENANT/ID`, in which neither part can contain a slash.
impl fmt::Display for SessionKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [tenant, id] = [&self.tenant, &self.id].map(|part| utf8_percent_encode(part, ESCAPED));
        write!(out, "{tenant}/{id}")
    }
}

/// Names a stored response. Nobody can guess one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResponseId(u128);

impl ResponseId {
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// Reads an id as it displays, and in no other spelling.
    pub fn parse(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text)
    }

    /// No session has this path, since its id would contain a slash.
    pub(crate) fn path(self, tenant: &str) -> String {
        response_beside(&SessionKey::new(tenant, "").to_string(), &self.to_string())
    }
}

impl fmt::Display for ResponseId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", self.0)
    }
}

/// The path of the response `id` that belongs to the same tenant as `path`.
pub fn response_beside(path: &str, id: &str) -> String {
    format!("{}/responses/{id}", tenant_of(path))
}

/// The `TENANT` of `TENANT/ID`, still percent-encoded.
pub fn tenant_of(path: &str) -> &str {
    path.split_once('/').map_or(path, |(tenant, _)| tenant)
}

pub fn random_name() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// The keys below one prefix. A `path` is a [`SessionKey`] as it displays, or that of a response.
pub struct Keys(pub String);

impl Keys {
    pub fn head(&self, path: &str) -> String {
        format!("{}heads/{path}", self.0)
    }

    pub fn lock(&self, path: &str) -> String {
        format!("{}locks/{path}", self.0)
    }

    /// What the keys of a log's chunks begin with.
    pub fn log(&self, log: &str) -> String {
        format!("{}logs/{log}/", self.0)
    }

    pub fn chunk(&self, log: &str, index: u32) -> String {
        format!("{}{index:08x}", self.log(log))
    }

    /// What the keys of a response's children begin with, and itself a key.
    pub fn children(&self, id: &str) -> String {
        format!("{}children/{id}/", self.0)
    }

    pub fn child(&self, parent: &str, id: &str) -> String {
        self.children(parent) + id
    }

    pub fn draft(&self, log: &str) -> String {
        format!("{}drafts/{log}", self.0)
    }

    pub fn account(&self, index: u32) -> String {
        format!("{}accounts/{index:02}", self.0)
    }

    /// What the keys of all tenants' usage begin with.
    pub fn usages(&self) -> String {
        format!("{}usage/", self.0)
    }

    pub fn usage(&self, tenant: &str, account: u32) -> String {
        format!("{}{tenant}/{account:02}", self.usages())
    }

    pub fn receipt(&self, name: &str) -> String {
        format!("{}receipts/{name}", self.0)
    }

    pub fn sweeper(&self) -> String {
        format!("{}sweeper", self.0)
    }
}
