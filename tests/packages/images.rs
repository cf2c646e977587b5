//! Both images, as their own user, with a read-only root and with no way out to a network.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use baton_tests::models::{SMOL, smol};
use baton_tests::{Process, assert_contains, eventually, run_client};

use crate::QUESTION;
use crate::chart::{HOSTS, Release};
use crate::podman::{self, Network};

pub async fn check(repository: &str, cuda_tests: &Path) {
    for tag in ["cpu", "cuda"] {
        check_chart(repository, tag).await;
        println!("The chart's pods answer in the {tag} image");
    }
    check_serve(&format!("{repository}:cpu")).await;
    println!("`baton serve` answers in the cpu image");
    check_libraries(&format!("{repository}:cuda"), cuda_tests).await;
    println!("The cuda image's libraries load, and compile every kernel");
}

async fn check_chart(repository: &str, tag: &str) {
    let (release, image) = (Release::render(repository, tag).await, format!("{repository}:{tag}"));
    let network = Network::new(&image, &HOSTS).await;
    fill_cache(&release.volume("worker", "cache")).await;
    let etcd = Process::spawn(&mut release.etcd(&etcd(), &image, &network));
    let start = |component| Process::spawn(&mut release.container(component, &network));
    let mut servers = [start("worker"), start("gateway"), etcd];

    let key = release.secret("baton-api-key").remove(0).1;
    ask(&image, &network, &key, &mut servers).await;
    run_client(&mut release.container("test", &network)).await;
    for server in &mut servers[..2] {
        check_stops(server).await;
    }
}

/// As the manual runs it, with one volume.
async fn check_serve(image: &str) {
    let (network, hub) = (Network::new(image, &[]).await, tempfile::tempdir().unwrap());
    fill_cache(hub.path()).await;
    let mut serve = network.container();
    serve.arg(format!("--volume={}/huggingface:/cache/huggingface", hub.path().display()));
    serve.args(["--volume=/cache", "--env=BATON_API_KEY=key", image, "serve", SMOL]);
    let mut server = [Process::spawn(&mut serve)];
    ask(image, &network, "key", &mut server).await;
    check_stops(&mut server[0]).await;
}

async fn check_libraries(image: &str, cuda_tests: &Path) {
    let report = run_client(podman::alone().args([image, "collect-env"])).await;
    for file in ["libnvrtc.so.13, compiles kernels", "libcublasLt.so.13", "libnccl.so.2"] {
        assert_contains(&report, &format!("at /opt/cuda/lib/{file}"));
    }
    // With -r, ldd also looks up every symbol.
    let script = "ldd -r /usr/local/bin/baton /opt/cuda/lib/*";
    let links = run_client(podman::alone().args(["--entrypoint=sh", image, "-c", script])).await;
    assert_contains(&links, "libnvrtc-builtins");
    assert!(!links.contains("not found") && !links.contains("undefined symbol"), "{links}");

    let mut tests = podman::alone();
    tests.arg(format!("--volume={}:/usr/local/bin/tests:ro", cuda_tests.display()));
    tests.args(["--entrypoint=tests", image, "every_kernel_compiles_cleanly"]);
    assert_contains(&run_client(&mut tests).await, "ok. 1 passed");
}

/// Asks with the image's own client, as soon as the servers are ready.
async fn ask(image: &str, network: &Network, key: &str, servers: &mut [Process]) {
    let script = format!("echo '{QUESTION}' | baton chat --temperature 0");
    let answer = eventually("the model answers", async || {
        for server in servers.iter_mut() {
            assert_eq!(server.status(), None, "a container has exited");
        }
        let mut chat = network.container();
        chat.arg(format!("--env=BATON_API_KEY={key}"));
        let mut chat = Process::spawn(chat.args(["--entrypoint=sh", image, "-c", &script]));
        chat.wait().await.success().then(|| chat.log())
    });
    assert_contains(&answer.await, "Paris");
}

/// Podman passes the signal on to Baton, which is process 1 there.
async fn check_stops(server: &mut Process) {
    server.signal("TERM");
    assert_eq!(server.wait().await.code(), Some(0));
    let log = server.log();
    assert!(!log.contains("Read-only file system") && !log.contains("Permission denied"), "{log}");
}

/// Copies the model to where a container with `cache` at `/cache` would have downloaded it.
async fn fill_cache(cache: &Path) {
    let (hub, repository) = (cache.join("huggingface/hub"), smol().ancestors().nth(2).unwrap());
    fs::create_dir_all(&hub).unwrap();
    run_client(Command::new("cp").arg("-R").arg(repository).arg(hub)).await;
    run_client(Command::new("chmod").args(["-R", "a+rwX"]).arg(cache.join("huggingface"))).await;
}

fn etcd() -> PathBuf {
    let path = env::var_os("PATH").unwrap();
    let mut candidates = env::split_paths(&path).map(|folder| folder.join("etcd"));
    candidates.find(|file| file.is_file()).expect("`cargo xtask image-test` installs etcd")
}
