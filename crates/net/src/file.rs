//! Reading the files that hold keys and certificates.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const FILE_BYTES_MAX: usize = 16 << 20;
pub(crate) const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {path:?}: {problem}")]
pub struct FileError {
    path: PathBuf,
    problem: String,
}

impl FileError {
    /// `problem` must not quote the file.
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// The file as UTF-8, or as UTF-16 if its byte order mark says so.
pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
        match bytes.len() {
            ..=FILE_BYTES_MAX => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
            _ => Err(io::Error::other(format!("it has more than {FILE_BYTES_MAX} bytes"))),
        }
    };
    read().map_err(|error| FileError::new(path, error))
}

/// A PEM file, in the form that TLS libraries read.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, FileError> {
    read_text(path).map(|text| tidy_pem(&text))
}

/// Parsers pass over a section whose `BEGIN` does not start a line, and so would silently drop it:
/// after an indent, or in files that were joined with their byte order marks or with no line end.
pub(crate) fn tidy_pem(text: &str) -> Vec<u8> {
    let text = text.replace(BYTE_ORDER_MARK, "").replace("-----BEGIN ", "\n-----BEGIN ");
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect::<String>().into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_is_the_same_however_it_was_saved_and_joined() {
        let one = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let chain = one.repeat(2);
        let utf16 = |bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
            format!("\u{feff}{chain}").encode_utf16().flat_map(bytes).collect()
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        for saved in [
            format!("\u{feff}{one}").repeat(2).into_bytes(),
            one.trim_end().repeat(2).into_bytes(),
            chain.replace('\n', " \t\r\n  ").into_bytes(),
            chain.replace('\n', "\r").into_bytes(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            std::fs::write(&file, &saved).unwrap();
            assert_eq!(read_pem(file.path()).unwrap(), chain.as_bytes(), "{saved:?}");
        }
    }
}
