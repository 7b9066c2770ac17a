//! How a batch is split to find its culprits in few runs of the checks.

/// How a trial of some jobs on top of the target went.
pub enum Trial<F> {
    /// They have landed, or have left the queue for a reason of their own.
    Cleared,
    /// `owner` is the position of the one job that asked for the check that failed, if only one did.
    Failed { failure: F, owner: Option<usize> },
    /// The search is moot, as when the target has moved.
    Abandoned,
}

/// Clears all the jobs that can be cleared. Returns the others, each with how it failed on its own, or
/// `None` if the search was abandoned.
///
/// All are tried at once. A run that fails is halved until its first culprit is found. With one culprit, the
/// rest are tried at once again. With more, runs are sized to pass about half of the time, which is when a
/// trial tells the most.
pub fn sift<J: Copy, F, E>(
    jobs: &[J],
    mut trial: impl FnMut(&[J]) -> Result<Trial<F>, E>,
) -> Result<Option<Vec<(J, F)>>, E> {
    let (mut queue, mut apart, mut culprits) = (jobs.to_vec(), Vec::new(), Vec::new());
    // The first `tainted` jobs of the queue are known to hold a culprit.
    let (mut tainted, mut decided) = (0_usize, 0);
    while !queue.is_empty() || !apart.is_empty() {
        let size = match (tainted, culprits.len()) {
            _ if queue.is_empty() => {
                queue.push(apart.remove(0));
                1
            }
            (0, 0 | 1) => queue.len(),
            (0, found) => (decided * 7 / (found * 10)).clamp(1, queue.len()),
            _ => (tainted / 2).max(1),
        };
        match trial(&queue[..size])? {
            Trial::Abandoned => return Ok(None),
            Trial::Cleared => {
                queue.drain(..size);
                (tainted, decided) = (tainted.saturating_sub(size), decided + size);
            }
            Trial::Failed { failure, .. } if size == 1 => {
                culprits.push((queue.remove(0), failure));
                (tainted, decided) = (0, decided + 1);
            }
            Trial::Failed { owner: Some(owner), .. } => {
                apart.push(queue.remove(owner));
                tainted = 0;
            }
            Trial::Failed { owner: None, .. } => tainted = size,
        }
    }
    Ok(Some(culprits))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// Returns the jobs that landed, those that did not, and how many different trees were tested.
    fn simulate(
        count: usize,
        fails: impl Fn(&[usize]) -> bool,
        names_owner: bool,
    ) -> (Vec<usize>, Vec<usize>, usize) {
        let (mut landed, mut tested) = (Vec::new(), BTreeSet::new());
        let culprits = sift(&Vec::from_iter(0..count), |jobs| {
            let tree = [&landed[..], jobs].concat();
            tested.insert(tree.clone());
            if fails(&tree) {
                let owner = jobs.iter().position(|&job| fails(&[job])).filter(|_| names_owner);
                return Ok::<_, ()>(Trial::Failed { failure: (), owner });
            }
            landed = tree;
            Ok(Trial::Cleared)
        });
        (landed, culprits.unwrap().unwrap().into_iter().map(|(job, ())| job).collect(), tested.len())
    }

    #[test]
    fn one_culprit_among_32_is_found_in_seven_runs_wherever_it_is() {
        for bad in 0..32 {
            let (landed, culprits, runs) = simulate(32, |tree| tree.contains(&bad), false);
            assert_eq!((landed.len(), culprits), (31, vec![bad]));
            assert!(runs <= 7, "{runs} runs with the culprit at {bad}");
        }
    }

    #[test]
    fn a_job_whose_own_check_fails_is_singled_out_at_once() {
        assert_eq!(simulate(32, |tree| tree.contains(&20), true).2, 3);
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn the_innocent_land_and_what_lands_passes(
            count in 1..60usize, bad in prop::collection::btree_set(0..60usize, 0..20), clash: (u8, u8), names_owner: bool,
        ) {
            let clash = [usize::from(clash.0) % 30, 30 + usize::from(clash.1) % 30];
            let fails = |tree: &[usize]| tree.iter().any(|job| bad.contains(job)) || clash.iter().all(|job| tree.contains(job));
            let (landed, culprits, runs) = simulate(count, fails, names_owner);
            prop_assert!(!fails(&landed));
            prop_assert_eq!(landed.len() + culprits.len(), count);
            prop_assert!(culprits.iter().all(|&job| fails(&[&landed[..], &[job]].concat())));
            prop_assert!(runs <= count + culprits.len() + 14);
        }
    }
}
