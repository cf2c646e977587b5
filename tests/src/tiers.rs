//! The cache's tiers as real processes: the checks that run on every device.
//! Answers are compared with their log-probabilities, bit for bit.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use baton_proto::v1::GenerateRequest;
use futures::future::join_all;

use crate::groups::Device;
use crate::handoff::{PAGE, SMALL_STEPS, answer, fresh, seeded};
use crate::states::{UNCACHED, after, cached_tokens, prompt_of, serve, state_tokens};
use crate::{Server, eventually};

/// A pool for one conversation, and little else.
async fn cramped(reference: &Server) -> String {
    format!("--kv-cache-tokens {} {SMALL_STEPS}", 2 * state_tokens(reference).await + 32 * PAGE)
}

async fn bytes(server: &Server, series: &str, tier: &str) -> f64 {
    server.http.metric(&format!(r#"baton_kv_offload_{series}{{tier="{tier}"}}"#)).await
}

/// The first turns of conversations that together overflow the pool, and the second turn of each.
async fn first_turns(server: &Server, reference: &Server) -> Vec<GenerateRequest> {
    let mut next_turns = Vec::new();
    for _ in 0..5 {
        let first = seeded(fresh(300, 41));
        assert_eq!(cached_tokens(server, reference, &first).await, 0);
        let said = answer(reference, &first).await.token_ids;
        next_turns.push(after(&[prompt_of(&first), &said].concat()));
        server.wait_until_idle().await;
    }
    next_turns
}

/// Conversations come back from host memory, several at once.
pub async fn check_host_tier(device: Device, model: &Path, flags: &str) {
    let reference = serve(device, model, &format!("--kv-cache-tokens 32K {UNCACHED}")).await;
    // A GPU has the tier by default.
    let size = if device == Device::Cpu { "--kv-offloading-size 0.5" } else { "" };
    let flags = format!("{} {size} {flags}", cramped(&reference).await);
    let server = serve(device, model, &flags).await;

    let next_turns = first_turns(&server, &reference).await;
    let turns = next_turns.iter().map(|turn| cached_tokens(&server, &reference, turn));
    let cached = join_all(turns).await;
    // A snapshot of a state may be as far back as the end of the first prompt.
    assert!(cached.iter().all(|&tokens| tokens >= 288 - PAGE), "{cached:?}");
    assert!(bytes(&server, "loaded_bytes_total", "host").await > 0.0);
    assert_eq!(bytes(&server, "failed_bytes_total", "host").await, 0.0);
    server.wait_until_idle().await;
}

fn block_files(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.join("baton-kv-0")).unwrap().map(|file| file.unwrap().path());
    files.filter(|path| !path.ends_with("owner")).collect()
}

/// Conversations come back from the disk after a kill, unless their files are damaged.
pub async fn check_disk_tier(device: Device, model: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let reference = serve(device, model, &format!("--kv-cache-tokens 32K {UNCACHED}")).await;
    let (pool, path) = (cramped(&reference).await, folder.path());
    let flags = format!("{pool} --kv-offloading-dir {}", path.display());
    let killed = serve(device, model, &flags).await;
    let next_turns = first_turns(&killed, &reference).await;
    drop(killed);

    let server = serve(device, model, &flags).await;
    let cached = cached_tokens(&server, &reference, &next_turns[0]).await;
    assert!(cached >= 288, "{cached}");

    for (at, file) in block_files(path).into_iter().enumerate() {
        let Ok(mut bytes) = fs::read(&file) else { continue };
        match at % 3 {
            0 => bytes.iter_mut().take(1).for_each(|byte| *byte ^= 1),
            1 => bytes.truncate(bytes.len() / 2),
            _ => bytes.fill(0),
        }
        fs::write(file, bytes).unwrap();
    }
    assert_eq!(cached_tokens(&server, &reference, &next_turns[1]).await, 0);
    assert!(bytes(&server, "failed_bytes_total", "disk").await > 0.0);
    server.wait_until_idle().await;

    // A lower limit applies to what is there already.
    let limit = bytes(&server, "used_bytes", "disk").await / 4.0;
    drop(server);
    let flags = format!("{flags} --kv-offloading-dir-size {}", limit / f64::from(1 << 30));
    let server = serve(device, model, &flags).await;
    first_turns(&server, &reference).await;
    eventually("the folder is within its limit", async || {
        let sizes = block_files(path).into_iter().filter_map(|file| file.metadata().ok());
        let used: u64 = sizes.map(|file| file.len().saturating_sub(8)).sum();
        (1.0..=limit).contains(&(used as f64)).then_some(())
    })
    .await;
}

/// A disk that stops answering costs the worker only its cached prefixes.
pub async fn check_hung_disk(device: Device, model: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let reference = serve(device, model, &format!("--kv-cache-tokens 32K {UNCACHED}")).await;
    let (pool, path) = (cramped(&reference).await, folder.path());
    let flags = format!("{pool} --kv-offloading-size 0 --kv-offloading-dir {}", path.display());
    let mut server = serve(device, model, &flags).await;
    let next_turns = first_turns(&server, &reference).await;

    // Opening a pipe blocks until it has a writer.
    let files = block_files(path);
    files.iter().for_each(|file| fs::remove_file(file).unwrap());
    assert!(Command::new("mkfifo").args(files).status().unwrap().success());
    for turn in &next_turns[..3] {
        assert_eq!(cached_tokens(&server, &reference, turn).await, 0);
    }
    server.wait_until_idle().await;
    assert_eq!(server.process.log().matches("loading them is slower").count(), 1);
    server.process.signal("TERM");
    assert!(server.process.wait().await.success());
}
