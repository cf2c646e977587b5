//! Fetches the id of a trainer's communicator from PyTorch's TCPStore, as a member of vLLM's
//! `StatelessProcessGroup` does.

use std::io::{self, ErrorKind};
use std::time::Duration;

use baton_engine::NcclId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

/// The trainer calls before it starts to listen.
const RETRY_DELAY: Duration = Duration::from_millis(50);
const VALIDATE: u8 = 0;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;
/// The store's host waits until all members have added to this. Unlike other keys, it has no slash in front.
const MEMBERS_KEY: &str = "init/";
const ID_KEY: &str = "/broadcast_from/0/0";
/// The pickle has the id and a few names.
const PICKLE_BYTES_MAX: u64 = 4096;

/// It waits for the trainer for as long as it is polled.
pub async fn fetch_id(host: &str, port: u16) -> io::Result<NcclId> {
    let mut store = loop {
        match TcpStream::connect((host, port)).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => sleep(RETRY_DELAY).await,
            connected => break connected?,
        }
    };
    let key = |key: &str| [&(key.len() as u64).to_le_bytes(), key.as_bytes()].concat();
    let (magic, one) = (MAGIC.to_le_bytes(), 1u64.to_le_bytes());
    store.write_all(&[&[VALIDATE][..], &magic, &[ADD], &key(MEMBERS_KEY), &one].concat()).await?;
    store.read_i64_le().await?;
    store.write_all(&[&[WAIT][..], &one, &key(ID_KEY)].concat()).await?;
    let foreign = || io::Error::other("it does not answer as the TCPStore of a trainer would");
    if store.read_u8().await? != 0 {
        return Err(foreign());
    }
    store.write_all(&[&[GET][..], &key(ID_KEY)].concat()).await?;
    let bytes = store.read_u64_le().await?;
    if bytes > PICKLE_BYTES_MAX {
        return Err(foreign());
    }
    let mut pickle = vec![0; bytes as usize];
    store.read_exact(&mut pickle).await?;
    id_in_pickle(&pickle).ok_or_else(foreign)
}

/// The id is its first object of bytes. This only steps over the opcodes before that, and runs none.
fn id_in_pickle(mut rest: &[u8]) -> Option<NcclId> {
    loop {
        let skipped = match rest.split_off_first()? {
            b'C' => {
                let bytes = usize::from(*rest.split_off_first()?);
                return rest.get(..bytes)?.try_into().ok();
            }
            // The protocol, and a reference to an earlier object.
            0x80 | b'h' => 1,
            // A frame's length.
            0x95 => 8,
            // A short string.
            0x8c => usize::from(*rest.split_off_first()?),
            // A global, a memo, a mark and an empty dictionary.
            0x93 | 0x94 | b'(' | b'}' => 0,
            _ => return None,
        };
        rest.split_off(..skipped)?;
    }
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::process::Command;
    use tokio::time::timeout;

    use super::*;

    /// Its constructor returns once both workers have counted themselves.
    const TRAINER: &str = r#"
import ctypes, pickle, socket, sys, time
from torch.distributed import TCPStore
class ncclUniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]
listener = socket.socket()
listener.bind(("127.0.0.1", 0))
port = listener.getsockname()[1]
print(port, flush=True)
time.sleep(0.2)
listener.listen()
store = TCPStore("127.0.0.1", port, 3, True, use_libuv=False, master_listen_fd=listener.fileno())
store.set("broadcast_from/0/0", pickle.dumps(ncclUniqueId.from_buffer_copy(bytes(range(128)))))
sys.stdin.read()
"#;

    #[tokio::test]
    async fn workers_get_the_id_from_pytorchs_store() {
        let mut python = Command::new(baton_testkit::torch::programs().join("python3"));
        python.args(["-c", TRAINER]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut trainer = python.kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(trainer.stdout.take().unwrap()).lines();
        let port = lines.next_line().await.unwrap().unwrap().parse().unwrap();
        let both = async { tokio::join!(fetch_id("127.0.0.1", port), fetch_id("127.0.0.1", port)) };
        let (first, second) = timeout(Duration::from_secs(60), both).await.unwrap();
        assert_eq!([first.unwrap(), second.unwrap()], [std::array::from_fn(|at| at as u8); 2]);
    }

    #[test]
    fn a_pickle_without_an_id_gives_none() {
        let whole = [&b"\x80\x04\x8c\x01C\x94}C\x80"[..], &[7; 128]].concat();
        assert_eq!(id_in_pickle(&whole), Some([7; 128]));
        assert!((0..whole.len()).all(|end| id_in_pickle(&whole[..end]).is_none()));
        assert_eq!(id_in_pickle(b"\x80\x04C\x02ab."), None);
        assert_eq!(id_in_pickle(b"HTTP/1.1 400"), None);
    }
}
