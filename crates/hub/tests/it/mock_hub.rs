//! A hub with one repository. Like the real one, it redirects weights to storage on another origin.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Instant,
};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use crate::{files, fixture};

pub const NAME: &str = "owner/tiny";

/// What goes wrong with one download of weights.
pub enum Fault {
    BreakAfter(usize),
    Corrupt,
    IgnoreRange,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub offset: usize,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub commit: String,
    pub required_token: Option<String>,
    pub etag_override: Option<String>,
    /// Hangs up on every request.
    pub down: bool,
    /// Answers a missing file with a bare 404.
    pub mirror: bool,
    /// Until then it answers 429, with this `Retry-After`.
    pub busy: Option<(Instant, u32)>,
    pub faults: VecDeque<Fault>,
    pub seen: Vec<Seen>,
    storage: String,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn serving(model: &str) -> Self {
        let state =
            State { files: files(&fixture(model)), commit: "a".repeat(40), ..State::default() };
        let state = Arc::new(Mutex::new(state));
        state.lock().unwrap().storage = listen(state.clone());
        Self { endpoint: listen(state.clone()), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The downloads since the last call.
    pub fn take_downloads(&self) -> Vec<Seen> {
        let is_redirect =
            |x: &Seen| x.path.ends_with(".safetensors") && x.path.contains("/resolve/");
        self.state().seen.drain(..).filter(|x| x.method == "GET" && !is_redirect(x)).collect()
    }
}

pub fn etag(name: &str, bytes: &[u8]) -> String {
    let hash = if name.ends_with(".safetensors") {
        digest(&SHA256, bytes)
    } else {
        let header = format!("blob {}\0", bytes.len());
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[header.as_bytes(), bytes].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn listen(state: Arc<Mutex<State>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let reply = state.lock().unwrap().answer(&parse(&head));
            // The client may have hung up first.
            let _ = stream.write_all(&reply);
        }
    });
    url
}

fn parse(head: &[String]) -> Seen {
    let words: Vec<_> = head[0].split(' ').collect();
    let headers: HashMap<_, _> = head.iter().filter_map(|line| line.split_once(": ")).collect();
    let range = headers.get("range").and_then(|x| x.strip_prefix("bytes=")?.strip_suffix('-'));
    Seen {
        method: words[0].into(),
        path: words[1].into(),
        token: headers.get("authorization").map(|x| x.replace("Bearer ", "")),
        offset: range.map_or(0, |offset| offset.parse().unwrap()),
    }
}

fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let len = body.len();
    let head = format!(
        "HTTP/1.1 {status} X\r\n{headers}content-length: {len}\r\nconnection: close\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

fn error(status: u16, code: &str) -> Vec<u8> {
    reply(status, &format!("x-error-code: {code}\r\n"), &[])
}

impl State {
    fn answer(&mut self, request: &Seen) -> Vec<u8> {
        self.seen.push(request.clone());
        if self.down {
            Vec::new()
        } else if let Some((_, seconds)) = self.busy.filter(|&(until, _)| Instant::now() < until) {
            reply(429, &format!("retry-after: {seconds}\r\n"), &[])
        } else if let Some(name) = request.path.strip_prefix("/storage/") {
            self.download(name, request.offset)
        } else if let Some(rest) = request.path.strip_prefix("/owner/renamed/") {
            reply(307, &format!("location: /{NAME}/{rest}\r\n"), &[])
        } else if let Some(rest) = request.path.strip_prefix(&format!("/{NAME}/resolve/")) {
            let (revision, name) = rest.split_once('/').unwrap();
            self.resolve(request, revision, name)
        } else {
            error(401, "RepoNotFound")
        }
    }

    fn resolve(&self, request: &Seen, revision: &str, name: &str) -> Vec<u8> {
        if self.required_token.is_some() && request.token != self.required_token {
            return error(401, "GatedRepo");
        }
        if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
            return error(404, "RevisionNotFound");
        }
        let Some(bytes) = self.files.get(name) else {
            return if self.mirror { reply(404, "", &[]) } else { error(404, "EntryNotFound") };
        };
        let etag = self.etag_override.clone().unwrap_or_else(|| etag(name, bytes));
        let commit = format!("x-repo-commit: {}\r\n", self.commit);
        if name.ends_with(".safetensors") {
            let target = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {}\r\n", bytes.len());
            let location = format!("location: {}/storage/{name}\r\n", self.storage);
            return reply(302, &[commit, target, location].concat(), &[]);
        }
        let mut reply = reply(200, &format!("{commit}etag: W/\"{etag}\"\r\n"), bytes);
        if request.method == "HEAD" {
            reply.truncate(reply.len() - bytes.len());
        }
        reply
    }

    fn download(&mut self, name: &str, offset: usize) -> Vec<u8> {
        let bytes = &self.files[name];
        let mut answer = reply(if offset == 0 { 200 } else { 206 }, "", &bytes[offset..]);
        match self.faults.pop_front() {
            Some(Fault::BreakAfter(sent)) => {
                answer.truncate(answer.len() - (bytes.len() - offset) + sent)
            }
            Some(Fault::Corrupt) => *answer.last_mut().unwrap() ^= 1,
            Some(Fault::IgnoreRange) => answer = reply(200, "", bytes),
            None => {}
        }
        answer
    }
}
