//! Runs as Kubernetes Jobs. The runner stays on the board's host, with the lease and the card, and only the
//! [`Attempt`](super::attempt::Attempt) is made in a pod.
//!
//! | File | Is |
//! |---|---|
//! | `kubectl.rs` | the Job, and all that is asked of the cluster |
//! | `remote.rs` | the host's side: it follows a pod to the end, or gives it up |
//! | `pod.rs`, `answer.rs` | the pod's side: the attempt, and each connection |
//! | `keys.rs` | what keeps the Secret out of the card |
//! | `wire.rs` | what the two say through `kubectl exec` |
//! | `parcel.rs` | the workspace on its way there, and the work on its way back |

mod answer;
mod keys;
mod kubectl;
mod parcel;
pub mod pod;
mod remote;
mod wire;

use std::path::{Path, PathBuf};

pub use self::answer::answer;
pub use self::kubectl::examine;
pub(super) use self::remote::Remote;
use crate::board::card::Card;
use crate::disk::{self, KIB};
use crate::format::names;

/// In a running card's `logs/`, it says what its pod is waiting for.
pub(super) const WAITING_FILE: &str = "waiting";

/// The pod's own volume.
const POD_DIR: &str = "/bop";

/// What a running card's pod is waiting for, if anything.
pub fn waits_for(card: &Card) -> Option<String> {
    disk::read_tail(&card.logs().join(WAITING_FILE), 0, KIB).unwrap_or_default()
}

/// Where a card lies in its pod.
pub(super) fn card_dir(card: &Card) -> PathBuf {
    Path::new(POD_DIR).join("order/board/running").join(names::folder(&card.id))
}

/// Why the cluster cannot be used until the user has seen to it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

impl Refusal {
    fn of_pod(why: &str) -> Self {
        Self(format!("its pod cannot start: {why}"))
    }
}
