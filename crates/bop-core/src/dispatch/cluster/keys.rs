//! The values in a pod's Secret, which are kept out of all that goes to the card.

use std::env;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;

use super::wire::MAX_PIECE;
use crate::disk;

/// Each key of the Secret is in the environment a second time, with this in front of its name.
pub const SECRET_PREFIX: &str = "BOP_SECRET_";
/// Anything shorter is a setting and no key, and would be found all over a log.
const SHORTEST_KEY: usize = 8;

#[derive(Default)]
pub struct Keys(Vec<Vec<u8>>);

impl Keys {
    pub fn of_secret() -> Self {
        let values = env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(SECRET_PREFIX));
        let values = values.map(|(_, value)| value.as_encoded_bytes().trim_ascii().to_vec());
        Self(values.filter(|value| value.len() >= SHORTEST_KEY).collect())
    }

    /// The length stays, so that offsets do. Text may have been cut in a key, at its start or before a `…`.
    pub fn masked(&self, text: &[u8]) -> Vec<u8> {
        let mut masked = text.to_vec();
        for key in &self.0 {
            let end = (SHORTEST_KEY..key.len()).rfind(|&length| text.starts_with(&key[key.len() - length..]));
            masked[..end.unwrap_or(0)].fill(b'*');
            for at in (0..text.len()).filter(|&at| text[at] == key[0]) {
                let same = text[at..].iter().zip(key).take_while(|(one, other)| one == other).count();
                if same == key.len()
                    || (same >= SHORTEST_KEY && text[at + same..].starts_with("…".as_bytes()))
                {
                    masked[at..at + same].fill(b'*');
                }
            }
        }
        masked
    }

    /// A masked piece of a log or another file. An end that may grow into a key is held back, unless the log is `whole`.
    pub fn read(&self, log: &Path, offset: u64, whole: bool) -> Result<Vec<u8>> {
        let Some(mut log) = disk::if_found(fs_err::File::open(log))? else { return Ok(Vec::new()) };
        let margin = self.0.iter().map(Vec::len).max().unwrap_or(0) as u64;
        let (before, mut text) = (margin.min(offset), Vec::new());
        log.seek(SeekFrom::Start(offset - before))?;
        log.take(before + MAX_PIECE + margin).read_to_end(&mut text)?;
        let beginnings = self.0.iter().flat_map(|key| (1..key.len()).map(|length| &key[..length]));
        let held = beginnings.filter(|beginning| !whole && text.ends_with(beginning)).map(<[u8]>::len).max();
        let end = (text.len() - held.unwrap_or(0)).min((before + MAX_PIECE) as usize);
        Ok(self.masked(&text).get(before as usize..end).unwrap_or_default().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_key_that_was_cut_is_masked() {
        let masked = Keys(vec![b"0123456789abcdef".to_vec()]).masked("6789abcdef, 0123456789…".as_bytes());
        assert_eq!(String::from_utf8(masked).unwrap(), "**********, **********…");
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn a_key_is_masked_however_its_log_is_written_and_read(writes in prop::collection::vec("(abab|abc|c|ab|\n){0,4}", 0..8)) {
            let (keys, mut log) = (Keys(vec![b"abababc".to_vec()]), tempfile::NamedTempFile::new().unwrap());
            let mut read = Vec::new();
            for (text, whole) in writes.iter().map(|text| (text.as_str(), false)).chain([("", true)]) {
                log.write_all(text.as_bytes()).unwrap();
                read.extend(keys.read(log.path(), read.len() as u64, whole).unwrap());
            }
            prop_assert_eq!(String::from_utf8(read).unwrap(), writes.concat().replace("abababc", "*******"));
        }
    }
}
