//! How a batch is split to find its culprits in few runs of the checks.

/// How a trial of some jobs on top of the target went.
pub enum Trial<F> {
    /// They have landed, or have left the queue for a reason of their own.
    Cleared,
    /// `suspects` are the positions, in order, of the jobs that the failure points to.
    Failed { failure: F, suspects: Vec<usize> },
    /// The search is moot, as when the target has moved.
    Abandoned,
}

/// How many of the jobs that came lately were culprits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    jobs: usize,
    culprits: usize,
}

impl Odds {
    const MEMORY: usize = 64;

    fn add(&mut self, jobs: usize, culprits: usize) {
        *self = Self { jobs: self.jobs + jobs, culprits: self.culprits + culprits };
        while self.jobs > Self::MEMORY {
            *self = Self { jobs: self.jobs / 2, culprits: self.culprits / 2 };
        }
    }

    /// How many jobs to try at once: all, unless culprits are common. Then it is a number that passes about
    /// half of the time, which is when a trial tells the most, and that halves evenly.
    fn batch(self) -> usize {
        if self.culprits < 2 { usize::MAX } else { 1 << (self.jobs / self.culprits).max(1).ilog2() }
    }
}

/// Clears all the jobs that can be cleared. Returns the others, each with how it failed on its own, or
/// `None` if the search was abandoned.
///
/// A batch that fails is halved until its first culprit is found, unless the failure points to a few jobs.
/// Those are taken out, and tried alone at the end.
pub fn sift<J: Copy, F, E>(
    jobs: &[J],
    odds: &mut Odds,
    mut trial: impl FnMut(&[J]) -> Result<Trial<F>, E>,
) -> Result<Option<Vec<(J, F)>>, E> {
    let (mut queue, mut apart, mut culprits) = (jobs.to_vec(), Vec::new(), Vec::new());
    // The first `tainted` jobs of the queue are known to hold a culprit.
    let mut tainted = 0_usize;
    while !queue.is_empty() || !apart.is_empty() {
        let size = match tainted {
            _ if queue.is_empty() => {
                queue.push(apart.remove(0));
                1
            }
            0 => odds.batch().min(queue.len()),
            _ => (tainted / 2).max(1),
        };
        match trial(&queue[..size])? {
            Trial::Abandoned => return Ok(None),
            Trial::Cleared => {
                queue.drain(..size);
                tainted = tainted.saturating_sub(size);
                odds.add(size, 0);
            }
            Trial::Failed { failure, .. } if size == 1 => {
                culprits.push((queue.remove(0), failure));
                tainted = 0;
                odds.add(1, 1);
            }
            // Output that names many jobs, such as a list of all tests, points to none.
            Trial::Failed { suspects, .. }
                if suspects.is_empty() || apart.len() + suspects.len() > jobs.len().div_ceil(3) =>
            {
                tainted = size;
            }
            Trial::Failed { suspects, .. } => {
                apart.extend(suspects.iter().enumerate().map(|(taken, at)| queue.remove(at - taken)));
                tainted = 0;
            }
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
        names_culprits: bool,
    ) -> (Vec<usize>, Vec<usize>, usize) {
        let (mut landed, mut tested) = (Vec::new(), BTreeSet::new());
        let culprits = sift(&Vec::from_iter(0..count), &mut Odds::default(), |jobs| {
            let tree = [&landed[..], jobs].concat();
            tested.insert(tree.clone());
            if fails(&tree) {
                let suspects = (0..jobs.len()).filter(|&at| names_culprits && fails(&[jobs[at]])).collect();
                return Ok::<_, ()>(Trial::Failed { failure: (), suspects });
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
    fn a_job_that_the_failure_points_to_is_singled_out_at_once() {
        assert_eq!(simulate(32, |tree| tree.contains(&20), true).2, 3);
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn the_innocent_land_and_what_lands_passes(
            count in 1..60usize, bad in prop::collection::btree_set(0..60usize, 0..20), clash: (u8, u8), names_culprits: bool,
        ) {
            let clash = [usize::from(clash.0) % 30, 30 + usize::from(clash.1) % 30];
            let fails = |tree: &[usize]| tree.iter().any(|job| bad.contains(job)) || clash.iter().all(|job| tree.contains(job));
            let (landed, culprits, runs) = simulate(count, fails, names_culprits);
            prop_assert!(!fails(&landed));
            prop_assert_eq!(landed.len() + culprits.len(), count);
            prop_assert!(culprits.iter().all(|&job| fails(&[&landed[..], &[job]].concat())));
            prop_assert!(runs <= count + culprits.len() + 14);
        }
    }
}
