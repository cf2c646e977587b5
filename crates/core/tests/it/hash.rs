use std::collections::HashSet;

use baton_core::{CacheKey, PAGE_TOKENS, PageHash};

#[test]
fn a_page_is_named_by_its_class_key_tokens_and_parent() {
    let root = |class, tenant, salt| PageHash::root(class, CacheKey::new(tenant, salt));
    let page = [0; PAGE_TOKENS];
    let base = root("cpu", "a", "");
    let mut names = vec![
        base.child(&page),
        base.child(&page).child(&page),
        root("cuda", "a", "").child(&page),
        root("cpu", "b", "").child(&page),
        root("cpu", "", "a").child(&page),
    ];
    for at in 0..PAGE_TOKENS {
        let mut changed = page;
        changed[at] = 1 << 24;
        names.push(base.child(&changed));
    }
    assert_eq!(names.iter().map(PageHash::prefix).collect::<HashSet<_>>().len(), names.len());
    assert_eq!(root("cpu", "a", "").child(&page), names[0]);
}
