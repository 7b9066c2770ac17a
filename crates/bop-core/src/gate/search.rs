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

    fn are_bad(self) -> bool {
        self.culprits >= 2
    }

    /// How many jobs to try at once: all, unless culprits are common. Then it is a number that passes about
    /// half of the time, which is when a trial tells the most, and that halves evenly.
    fn batch(self) -> usize {
        if self.are_bad() { 1 << (self.jobs / self.culprits).max(1).ilog2() } else { usize::MAX }
    }
}

/// A job that failed on its own.
pub struct Culprit<J, F> {
    pub job: J,
    pub failure: F,
    /// An earlier failure that was either this job's or that other one's.
    pub shared: Option<(J, F)>,
}

/// Clears all the jobs that can be cleared, and returns the others. `None` means that the search was abandoned.
///
/// A batch that fails is halved until its first culprit is found, unless the failure points to a few jobs.
/// Those are taken out, and tried alone at the end. So is the last pair while culprits are common, as that
/// trial can then serve as a culprit's second try too.
pub fn sift<J: Copy, F: Clone, E>(
    jobs: &[J],
    odds: &mut Odds,
    mut trial: impl FnMut(&[J]) -> Result<Trial<F>, E>,
) -> Result<Option<Vec<Culprit<J, F>>>, E> {
    let (mut queue, mut apart, mut pairs, mut culprits) = (jobs.to_vec(), Vec::new(), Vec::new(), Vec::new());
    // How many jobs at the front of the queue are known to hold a culprit, and by what failure.
    let mut tainted: Option<(usize, F)> = None;
    loop {
        if let Some((_, failure)) =
            tainted.take_if(|(count, _)| *count == 2 && queue.len() > 2 && odds.are_bad())
        {
            pairs.push((queue.remove(0), queue.remove(0), failure));
            odds.add(2, 1);
        }
        if queue.is_empty() {
            for (job, other, earlier) in pairs.drain(..) {
                match trial(&[job])? {
                    Trial::Abandoned => return Ok(None),
                    Trial::Cleared => apart.push((other, Some((job, earlier)))),
                    Trial::Failed { failure, .. } => {
                        culprits.push(Culprit { job, failure, shared: Some((other, earlier)) });
                        queue.push(other);
                    }
                }
            }
        }
        let (size, shared) = match &tainted {
            _ if queue.is_empty() && apart.is_empty() => return Ok(Some(culprits)),
            _ if queue.is_empty() => {
                let (job, shared) = apart.remove(0);
                queue.push(job);
                (1, shared)
            }
            None => (odds.batch().min(queue.len()), None),
            Some((count, _)) => ((count / 2).max(1), None),
        };
        match trial(&queue[..size])? {
            Trial::Abandoned => return Ok(None),
            Trial::Cleared => {
                queue.drain(..size);
                tainted = tainted
                    .filter(|(count, _)| *count > size)
                    .map(|(count, failure)| (count - size, failure));
                odds.add(size, 0);
            }
            Trial::Failed { failure, .. } if size == 1 => {
                odds.add(usize::from(shared.is_none()), usize::from(shared.is_none()));
                culprits.push(Culprit { job: queue.remove(0), failure, shared });
                tainted = None;
            }
            // Output that names many jobs, such as a list of all tests, points to none.
            Trial::Failed { failure, suspects }
                if suspects.is_empty() || apart.len() + suspects.len() > jobs.len().div_ceil(3) =>
            {
                tainted = Some((size, failure));
            }
            Trial::Failed { suspects, .. } => {
                apart.extend(suspects.iter().enumerate().map(|(taken, at)| (queue.remove(at - taken), None)));
                tainted = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::format::names;

    /// A failure is the tree that failed.
    type Found = Culprit<usize, Vec<usize>>;

    /// Returns the jobs that landed, the culprits, and how many different trees were tested.
    fn simulate(
        count: usize,
        fails: impl Fn(&[usize]) -> bool,
        names_culprits: bool,
    ) -> (Vec<usize>, Vec<Found>, usize) {
        let (mut landed, mut tested) = (Vec::new(), BTreeSet::new());
        let culprits = sift(&Vec::from_iter(0..count), &mut Odds::default(), |jobs| {
            let tree = [&landed[..], jobs].concat();
            tested.insert(tree.clone());
            if fails(&tree) {
                let suspects = (0..jobs.len()).filter(|&at| names_culprits && fails(&[jobs[at]])).collect();
                return Ok::<_, ()>(Trial::Failed { failure: tree, suspects });
            }
            landed = tree;
            Ok(Trial::Cleared)
        });
        (landed, culprits.unwrap().unwrap(), tested.len())
    }

    #[test]
    fn with_one_culprit_in_five_there_are_fewer_runs_than_jobs_second_tries_included() {
        let mut shuffled = Vec::from_iter(0..400_usize);
        shuffled.sort_by_key(|job| names::digest(job.to_string()));
        for order in [shuffled, Vec::from_iter(0..400), Vec::from_iter(2..402)] {
            let bad = Vec::from_iter(order.iter().map(|job| job % 5 == 0));
            let (landed, culprits, runs) = simulate(400, |tree| tree.iter().any(|&job| bad[job]), false);
            let is_untried =
                |culprit: &&Found| culprit.shared.as_ref().is_none_or(|(other, _)| !landed.contains(other));
            let (runs, culprits) = (runs + culprits.iter().filter(is_untried).count(), culprits.len());
            assert!(runs < 400 && culprits == 80, "{runs} runs for {culprits} culprits");
        }
    }

    #[test]
    fn one_culprit_among_32_is_found_in_seven_runs_wherever_it_is() {
        for bad in 0..32 {
            let (landed, culprits, runs) = simulate(32, |tree| tree.contains(&bad), false);
            assert_eq!((landed.len(), culprits.len(), culprits[0].job), (31, 1, bad));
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
            for Culprit { job, shared, .. } in &culprits {
                prop_assert!(fails(&[&landed[..], &[*job]].concat()));
                let is_pair = |(other, tree): &(usize, Vec<usize>)| tree.iter().all(|it| [job, other].contains(&it) || landed.contains(it));
                prop_assert!(shared.iter().all(is_pair));
            }
            prop_assert!(runs <= count + culprits.len() + 14);
        }
    }
}
