//! `ARCHITECTURE.md` lists each crate's modules in an order, and this holds the code to it.

use std::collections::BTreeSet;
use std::fs;

use bop_core::disk;

use crate::world::source_path;

/// The names in the first column of the table under `heading`.
fn listed(heading: &str) -> Vec<String> {
    let page = fs::read_to_string(source_path("ARCHITECTURE.md")).unwrap();
    let rows = page.split_once(heading).unwrap().1.lines().skip(2).take_while(|line| line.starts_with('|'));
    let names = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    names.map(|name| name.trim_end_matches(".rs").trim_end_matches('/').to_owned()).collect()
}

/// What `source` names after `crate::`, alone or in braces.
fn used(source: &str) -> impl Iterator<Item = &str> {
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => Vec::from_iter(group.split_once('}').unwrap().0.split(',')),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn each_module_is_listed_and_uses_only_those_above_it() {
    for name in ["bop-core", "bop"] {
        let (order, root) = (listed(&format!("| In `{name}` |")), source_path(&format!("crates/{name}/src")));
        let mut found = BTreeSet::new();
        for file in disk::walk(&root).map(|entry| entry.unwrap().into_path()) {
            let top = file.strip_prefix(&root).unwrap().iter().next().unwrap_or_default();
            let module = top.to_str().unwrap().trim_end_matches(".rs");
            if file.extension().is_none_or(|suffix| suffix != "rs") || ["lib", "main"].contains(&module) {
                continue;
            }
            found.insert(module.to_owned());
            let below = Vec::from_iter(order.iter().skip_while(|known| *known != module).skip(1));
            for other in used(&fs::read_to_string(&file).unwrap()) {
                assert!(!below.iter().any(|below| *below == other), "{} uses {other}", file.display());
            }
        }
        assert_eq!(found, BTreeSet::from_iter(order));
    }
}
