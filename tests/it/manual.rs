//! The README and the pages under docs/.

use std::fs;
use std::path::{Path, PathBuf};

use baton_tests::models::{SMOL, smol};
use baton_tests::{Server, assert_contains, baton, root, run_client, under};

fn readme() -> String {
    fs::read_to_string(root().join("README.md")).unwrap()
}

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// Every request in the README asks for the capital of France.
#[tokio::test]
async fn the_readme_examples_get_sensible_answers() {
    smol();
    let server = Server::serve(SMOL, "").await;
    let (http, grpc) = (server.http.address.to_string(), server.grpc.address.to_string());
    let readme = readme().replace("\\\n", "");
    let blocks = readme.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut lines = blocks.flat_map(str::lines).filter(|line| !line.is_empty());
    assert_eq!(lines.next(), Some("cargo install --locked --path crates/baton"));
    assert_eq!(lines.next().unwrap(), format!("baton serve {SMOL}"));

    let requests: Vec<_> = lines.filter(|line| !line.starts_with("cargo xtask ")).collect();
    assert!(requests.len() >= 3, "{requests:?}");
    for request in requests {
        let request = request.replace("localhost:8000", &http).replace("localhost:8001", &grpc);
        let script = format!("baton() {{ \"$0\" \"$@\"; }}; {request}");
        let mut shell = under(&["sh", "-c", &script], &baton([""; 0]));
        shell.env("no_proxy", "127.0.0.1").env("BATON_URL", &grpc);
        assert_contains(&run_client(&mut shell).await, "Paris");
    }
}

#[test]
fn the_readme_lists_every_page() {
    let readme = readme();
    for page in pages() {
        let row = format!("](docs/{}) |", page.file_name().unwrap().display());
        assert!(readme.contains(&row), "the README's table lacks {}", page.display());
    }
}

/// The text of a page outside its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// What GitHub calls the page's headings in a link.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&it| it.is_alphanumeric() || "-_".contains(it)).collect()
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages().into_iter().chain([root().join("README.md")]) {
        let text = prose(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(&anchor.into()))
            {
                broken.push(format!("{link} in {}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
