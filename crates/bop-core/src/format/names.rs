//! How ids become folder and branch names, and back.

use std::path::Path;

use anyhow::{Result, ensure};
use uuid::Uuid;

use super::glyph::Glyph;

pub const SUFFIXES: [&str; 2] = [".jobcard", ".bop"];

// A file name holds 255 bytes: a glyph, the job's id, a stage, a number and the suffix.
pub const MAX_JOB_ID: usize = 160;
pub const MAX_NAME: usize = 64;
pub const MAX_CARD_ID: usize = 240;

/// Checks a name that becomes part of a path. `kind` says what it names.
pub fn check(kind: &str, name: &str, max_bytes: usize) -> Result<()> {
    ensure!(!name.trim().is_empty(), "the {kind} is empty");
    ensure!(name.len() <= max_bytes, "the {kind} {name:?} is longer than {max_bytes} bytes");
    ensure!(!name.starts_with('.'), "the {kind} {name:?} may not start with a dot");
    ensure!(!name.contains('/'), "the {kind} {name:?} may not contain a slash");
    ensure!(!name.contains(char::is_control), "the {kind} {name:?} may not contain control characters");
    Ok(())
}

pub fn folder(id: &str) -> String {
    format!("{id}{}", SUFFIXES[0])
}

/// The id that a folder's name gives, if it is a card's.
pub fn id_of_folder(name: &str) -> Option<&str> {
    let stem =
        SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).filter(|_| !name.starts_with('.'))?;
    let bare = Glyph::leading(stem).and_then(|_| stem[4..].strip_prefix('-'));
    Some(bare.unwrap_or(stem))
}

/// Every folder name that gives `id`, the likeliest first.
pub fn folders(id: &str) -> impl Iterator<Item = String> {
    let prefixes = std::iter::once(String::new()).chain(Glyph::all().map(|glyph| format!("{glyph}-")));
    prefixes.flat_map(move |prefix| SUFFIXES.map(|suffix| format!("{prefix}{id}{suffix}")))
}

/// Lower-case words joined by hyphens, in at most 40 characters.
pub fn slug(text: &str) -> String {
    let mut slug = String::new();
    for word in text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        if !slug.is_empty() && slug.chars().count() + word.chars().count() >= 40 {
            break;
        }
        slug.extend((!slug.is_empty()).then_some('-'));
        slug.extend(word.chars().flat_map(char::to_lowercase).take(40));
    }
    slug
}

/// Eight hexadecimal digits that stand for `bytes`, the same in every release.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, bytes.as_ref()).simple().to_string()[..8].to_owned()
}

/// A short name for a path.
pub fn digest_of(path: &Path) -> String {
    digest(path.as_os_str().as_encoded_bytes())
}

/// The rules of `git check-ref-format --branch`. A full name, as in `refs/heads/main`, would name another branch.
pub fn is_branch(name: &str) -> bool {
    let is_ref = gix_validate::reference::branch_name(format!("refs/heads/{name}").as_str().into()).is_ok();
    is_ref && !name.starts_with("refs/") && !name.starts_with('-') && name != "@"
}

/// `job/<id>`, or a name of its own for an id that git would refuse.
pub fn default_branch(job: &str) -> String {
    Some(format!("job/{job}")).filter(|name| is_branch(name)).unwrap_or_else(|| spare_branch("job/", job, 0))
}

/// Whether bop gives `job` such a name. Beside a branch that is named `job`, it starts with `job-`.
pub fn is_jobs_own(branch: &str, job: &str) -> bool {
    let is_its = |rest: &str| rest == job || spare_branches("", job).any(|spare| spare == rest);
    branch.starts_with("job/") || branch.strip_prefix("job-").is_some_and(is_its)
}

/// Names for a job whose usual one is taken.
pub fn spare_branches(prefix: &str, job: &str) -> impl Iterator<Item = String> {
    (0..100).map(move |attempt| spare_branch(prefix, job, attempt))
}

fn spare_branch(prefix: &str, job: &str, attempt: u32) -> String {
    let words = Some(slug(job)).filter(|slug| !slug.is_empty()).unwrap_or("card".into());
    format!("{prefix}{words}-{}", digest(format!("{attempt} {job}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn git_accepts_the_branch_of_any_id(id in r"[a-c.@{ ~\\修🂠-]{1,6}(\.lock)?") {
            let git_accepts = |name: &str| {
                let mut git = std::process::Command::new("git");
                git.args(["check-ref-format", &format!("refs/heads/{name}")]).status().unwrap().success()
            };
            prop_assert!(git_accepts(&default_branch(&id)));
            prop_assert_eq!(is_branch(&format!("job/{id}")), git_accepts(&format!("job/{id}")));
        }

        #[test]
        fn every_folder_name_gives_its_id_back(id in "[a-z修 -][a-z修. -]{0,8}") {
            for name in folders(&id) {
                prop_assert_eq!(id_of_folder(&name), Some(id.as_str()));
            }
        }
    }
}
