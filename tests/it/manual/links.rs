//! Every page can be found, and every link leads somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use baton_tests::root;

use super::{pages, read};

fn all_pages() -> impl Iterator<Item = PathBuf> {
    ["guide", "reference", "internals"].into_iter().flat_map(pages)
}

#[test]
fn the_readme_lists_every_page() {
    let readme = read("README.md");
    let (_, table) = readme.split_once("## Documentation").unwrap();
    for page in all_pages() {
        let path = page.strip_prefix(root()).unwrap().display();
        assert!(table.contains(&format!("]({path})")), "the README's table lacks {path}");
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
    for page in all_pages().chain(["README.md", "CHANGELOG.md"].map(|name| root().join(name))) {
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
