use std::collections::HashSet;

use baton_core::{CacheKey, CacheKind, PAGE_TOKENS, PageHash, Request, TokenId, page_names};

fn last_name(class: &str, tenant: &str, salt: &str, tokens: &[TokenId]) -> u64 {
    let request =
        Request { cache_key: CacheKey::new(tenant, salt), ..Request::new(tokens.to_vec()) };
    page_names(class, &request).last().unwrap().prefix()
}

#[test]
fn a_page_is_named_by_its_class_key_kind_tokens_and_parent() {
    let page = [0; PAGE_TOKENS];
    let base = last_name("cpu", "a", "", &page);
    let mut names = vec![
        base,
        last_name("cpu", "a", "", &[0; 2 * PAGE_TOKENS]),
        last_name("cuda", "a", "", &page),
        last_name("cpu", "b", "", &page),
        last_name("cpu", "", "a", &page),
        PageHash::prefix_in_kind(base, CacheKind::Window(16)),
        PageHash::prefix_in_kind(base, CacheKind::Window(17)),
    ];
    for at in 0..PAGE_TOKENS {
        let mut changed = page;
        changed[at] = 1 << 24;
        names.push(last_name("cpu", "a", "", &changed));
    }
    assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
    assert_eq!(last_name("cpu", "a", "", &[0; 2 * PAGE_TOKENS - 1]), base);
    assert_eq!(PageHash::prefix_in_kind(base, CacheKind::Full), base);
}
