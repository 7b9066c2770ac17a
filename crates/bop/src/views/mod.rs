//! What the views show, apart from how. The terminal, `--json` and the pages all draw from here.

pub mod diagnosis;
pub mod diff;
pub mod inspection;
pub mod live;
pub mod log;
pub mod overview;
pub mod status;
pub mod timeline;
