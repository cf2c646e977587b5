//! Brings one file into the cache: resumed where it broke off, and verified before it is visible.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use reqwest::StatusCode;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::{
    HubError,
    cache::{Cache, Commit, create_parent, is_hex},
    error::FetchError,
    progress::Progress,
    remote::{Entry, Remote, RemoteFile},
    retry::retry,
};

const BUFFER_BYTES: usize = 1 << 20;

/// The file's path in the commit's snapshot, or `None` if the commit has no such file.
pub(crate) fn ensure(
    remote: &Remote,
    cache: &Cache,
    commit: &Commit,
    name: &str,
) -> Result<Option<PathBuf>, FetchError> {
    let path = cache.snapshot(commit).join(name);
    if path.exists() {
        return Ok(Some(path));
    }
    if cache.is_known_absent(commit, name) {
        return Ok(None);
    }
    let file = match retry(|| remote.describe(commit, name))? {
        Entry::File(file) => file,
        Entry::Absent => {
            cache.mark_absent(commit, name);
            return Ok(None);
        }
        Entry::NotServed => return Ok(None),
    };
    let _lock = cache.lock(&file.etag)?;
    let blob = cache.blob(&file.etag);
    if !blob.exists() && !path.exists() {
        let partial = cache.blob(&format!("{}.incomplete", file.etag));
        let download = Download { remote, commit, name, file: &file, partial: &partial };
        retry(|| download.attempt())?;
        fs::rename(&partial, &blob).map_err(HubError::io("write", &blob))?;
    }
    cache.link(commit, name, &file.etag)?;
    Ok(Some(path))
}

struct Download<'a> {
    remote: &'a Remote<'a>,
    commit: &'a Commit,
    name: &'a str,
    file: &'a RemoteFile,
    partial: &'a Path,
}

impl Download<'_> {
    /// On success the partial file is whole, verified and on disk.
    fn attempt(&self) -> Result<(), FetchError> {
        let unwritable = || HubError::io("write", self.partial);
        let mut output = create_parent(self.partial)
            .and_then(|_| File::options().create(true).append(true).open(self.partial))
            .map_err(unwritable())?;
        let have = output.metadata().map_err(unwritable())?.len();
        if have < self.file.size {
            self.receive(&mut output, have)?;
        }
        if !self.is_intact().map_err(HubError::io("read", self.partial))? {
            fs::remove_file(self.partial).map_err(unwritable())?;
            let problem = format!("{} does not match its size or checksum; try later", self.name);
            return Err(FetchError::Interrupted(problem));
        }
        Ok(output.sync_all().map_err(unwritable())?)
    }

    fn receive(&self, output: &mut File, mut have: u64) -> Result<(), FetchError> {
        let unwritable = || HubError::io("write", self.partial);
        let mut response = self.remote.get(self.commit, self.name, have)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            output.set_len(0).map_err(unwritable())?;
            have = 0;
        }
        let mut progress = Progress::start(self.name, self.file.size, have);
        let mut buffer = vec![0; BUFFER_BYTES];
        while have < self.file.size {
            let count = match response.read(&mut buffer) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                result => result,
            };
            let count = count.map_err(|error| {
                FetchError::interrupted(&format!("the download of {} broke off", self.name), &error)
            })?;
            output.write_all(&buffer[..count]).map_err(unwritable())?;
            have += count as u64;
            progress.advance_to(have);
        }
        Ok(())
    }

    /// The hub's tag is the SHA-256 of a large file and the Git object id of a small one. A mirror's
    /// own kind of tag leaves only the size to check.
    fn is_intact(&self) -> io::Result<bool> {
        let RemoteFile { etag, size } = self.file;
        let mut input = File::open(self.partial)?;
        if input.metadata()?.len() != *size {
            return Ok(false);
        }
        let mut hash = match etag.len() {
            64 if is_hex(etag) => Context::new(&SHA256),
            40 if is_hex(etag) => {
                let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hash.update(format!("blob {size}\0").as_bytes());
                hash
            }
            _ => return Ok(true),
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = input.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        let digits: String = hash.finish().as_ref().iter().map(|x| format!("{x:02x}")).collect();
        Ok(digits.eq_ignore_ascii_case(etag))
    }
}
