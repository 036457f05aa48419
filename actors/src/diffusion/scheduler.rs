//! Decides which requests take the next denoise step. It touches no tensor.
//!
//! The request with the least work left leads a step, and others of its shape join it. So that nothing starves, the
//! oldest request leads once those that overtook it have had a few times the cost of its step.

use std::collections::BTreeMap;

use anyhow::Result;
use models::Course;
use plane::{Fault, RequestId};

/// The work that others may do for each unit of the oldest request's.
const OVERTAKING: u64 = 3;

/// The last three are reported once, by the call that ends the request and forgets it.
#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    /// It has had no step here yet.
    Waiting,
    Running,
    /// It has run, and was left out of the latest step.
    Preempted,
    Completed,
    Failed(Fault),
    Aborted,
}

struct Entry<Shape> {
    course: Course<Shape>,
    status: Status,
    arrival: u64,
}

pub struct StepScheduler<Shape> {
    entries: BTreeMap<RequestId, Entry<Shape>>,
    /// The most work in a step that several requests share.
    batch_cost: u64,
    arrivals: u64,
    /// The work done since the oldest ready request last had a step.
    overtaken: u64,
}

/// The rules of admission, which need no scheduler.
pub fn check<Shape>(&Course { steps, step_index, has_solver_state, .. }: &Course<Shape>) -> Result<(), Fault> {
    if steps == 0 {
        Err(Fault::invalid("num_inference_steps", "must be positive"))
    } else if step_index >= steps {
        Err(Fault::invalid("step_index", format!("must be below the {steps} steps, got {step_index}")))
    } else if step_index > 0 && !has_solver_state {
        Err(Fault::invalid("step_index", "needs the solver's state at that step"))
    } else {
        Ok(())
    }
}

fn work_left<Shape>(course: &Course<Shape>) -> u64 {
    course.step_cost.saturating_mul((course.steps - course.step_index) as u64)
}

impl<Shape: PartialEq> StepScheduler<Shape> {
    pub fn new(batch_cost: u64) -> Self {
        Self { entries: BTreeMap::new(), batch_cost, arrivals: 0, overtaken: 0 }
    }

    pub fn admit(&mut self, id: RequestId, mut course: Course<Shape>) -> Result<(), Fault> {
        check(&course)?;
        if self.entries.contains_key(&id) {
            return Err(Fault::internal("the request was admitted twice"));
        }
        // Steps that cost nothing could overtake for ever.
        course.step_cost = course.step_cost.max(1);
        self.arrivals += 1;
        self.entries.insert(id, Entry { course, status: Status::Waiting, arrival: self.arrivals });
        Ok(())
    }

    /// Picks the next step's batch from the admitted requests that are `ready`. One that ends a step needs an [`Self::update`].
    pub fn schedule(&mut self, ready: &[RequestId]) -> Vec<RequestId> {
        let mut queue: Vec<_> = self.entries.iter().filter(|(id, _)| ready.contains(id)).collect();
        let mut batch = Vec::new();
        if let Some((oldest, first)) = queue.iter().copied().min_by_key(|(_, entry)| entry.arrival) {
            let is_due = self.overtaken >= first.course.step_cost.saturating_mul(OVERTAKING);
            queue.sort_by_key(|&(id, entry)| (!(is_due && id == oldest), work_left(&entry.course), entry.arrival));
            let mut cost = 0u64;
            for (id, Entry { course, .. }) in &queue {
                let with_it = cost.saturating_add(course.step_cost);
                if batch.is_empty() || (course.shape == queue[0].1.course.shape && with_it <= self.batch_cost) {
                    batch.push(**id);
                    cost = with_it;
                }
            }
            self.overtaken = if batch.contains(oldest) { 0 } else { self.overtaken.saturating_add(cost) };
        }
        for (id, entry) in &mut self.entries {
            if batch.contains(id) {
                entry.status = Status::Running;
            } else if entry.status == Status::Running {
                entry.status = Status::Preempted;
            }
        }
        batch
    }

    /// Takes a step's result, which is the request's new step index, and gives its status.
    /// A result for a request that is not running is ignored.
    pub fn update(&mut self, id: RequestId, result: Result<Option<usize>>) -> Option<Status> {
        let course = &mut self.entries.get_mut(&id).filter(|entry| entry.status == Status::Running)?.course;
        course.step_index += 1;
        let failed = |problem: String| Status::Failed(Fault::internal(problem));
        let ending = match result {
            Ok(Some(index)) if index != course.step_index => {
                failed(format!("step {} reported the index {index}", course.step_index))
            }
            Ok(Some(index)) if index < course.steps => return Some(Status::Running),
            Ok(Some(_)) => Status::Completed,
            Ok(None) => failed("a denoise step reported no step index".into()),
            Err(error) => Status::Failed(Fault::internal(error)),
        };
        self.entries.remove(&id);
        Some(ending)
    }

    /// Aborts every request that is `gone`, and returns them.
    pub fn abort(&mut self, gone: impl Fn(RequestId) -> bool) -> Vec<(RequestId, Status)> {
        self.entries.extract_if(.., |&id, _| gone(id)).map(|(id, _)| (id, Status::Aborted)).collect()
    }

    /// None for a request that is unknown or has ended.
    pub fn status(&self, id: RequestId) -> Option<&Status> {
        self.entries.get(&id).map(|entry| &entry.status)
    }

    /// How many requests have had no step yet.
    pub fn waiting(&self) -> usize {
        self.entries.values().filter(|entry| entry.status == Status::Waiting).count()
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    type Scheduler = StepScheduler<char>;

    fn id(number: u64) -> RequestId {
        RequestId { number, attempt: 0 }
    }

    fn course(shape: char, steps: usize, step_cost: u64) -> Course<char> {
        Course { shape, steps, step_cost, step_index: 0, has_solver_state: false }
    }

    /// The requests are numbered from 0.
    fn scheduler(batch_cost: u64, courses: &[Course<char>]) -> Scheduler {
        let mut scheduler = Scheduler::new(batch_cost);
        (0..).zip(courses).for_each(|(number, &course)| scheduler.admit(id(number), course).unwrap());
        scheduler
    }

    /// Runs a step that goes well, with everyone ready.
    fn turn(scheduler: &mut Scheduler) -> Vec<u64> {
        let batch = scheduler.schedule(&scheduler.entries.keys().copied().collect::<Vec<_>>());
        for &id in &batch {
            scheduler.update(id, Ok(Some(scheduler.entries[&id].course.step_index + 1)));
        }
        batch.iter().map(|id| id.number).collect()
    }

    #[test]
    fn each_update_is_one_step_and_the_last_leaves_nothing_behind() {
        let mut scheduler = scheduler(1, &[course('a', 2, 1)]);
        assert_eq!((scheduler.status(id(0)), scheduler.waiting()), (Some(&Status::Waiting), 1));
        for (index, status) in [(1, Status::Running), (2, Status::Completed)] {
            assert_eq!(scheduler.schedule(&[id(0)]), [id(0)]);
            assert_eq!(scheduler.update(id(0), Ok(Some(index))), Some(status));
        }
        assert!(scheduler.entries.is_empty() && scheduler.schedule(&[id(0)]).is_empty());
    }

    #[test]
    fn a_request_starts_within_its_steps_and_later_only_with_its_solver_state() {
        let at = |step_index, has_solver_state| Course { step_index, has_solver_state, ..course('a', 3, 1) };
        let mut scheduler = scheduler(1, &[at(2, true)]);
        for refused in [course('a', 0, 1), at(3, true), at(usize::MAX, true), at(1, false)] {
            assert!(matches!(scheduler.admit(id(1), refused).unwrap_err().kind, plane::FaultKind::Invalid { .. }));
        }
        assert!(scheduler.admit(id(0), at(0, false)).is_err());
        assert_eq!([turn(&mut scheduler), turn(&mut scheduler)], [vec![0], vec![]]);
    }

    #[test]
    fn an_error_or_a_missing_or_wrong_index_fails_only_its_own_request() {
        for (result, words) in
            [(Err(anyhow!("no memory")), "no memory"), (Ok(None), "no step index"), (Ok(Some(2)), "index 2")]
        {
            let mut scheduler = scheduler(2, &[course('a', 3, 1); 2]);
            assert_eq!(scheduler.schedule(&[id(0), id(1)]).len(), 2);
            assert!(
                matches!(scheduler.update(id(0), result), Some(Status::Failed(fault)) if fault.message.contains(words))
            );
            assert_eq!(scheduler.update(id(1), Ok(Some(1))), Some(Status::Running));
            assert_eq!((turn(&mut scheduler), scheduler.status(id(0))), (vec![1], None));
        }
    }

    #[test]
    fn a_result_for_a_finished_unknown_or_waiting_request_is_ignored() {
        let mut scheduler = scheduler(1, &[course('a', 1, 1), course('b', 1, 1)]);
        assert_eq!(turn(&mut scheduler), [0]);
        for number in [0, 1, 7] {
            assert_eq!(scheduler.update(id(number), Err(anyhow!("late"))), None);
        }
        assert_eq!((turn(&mut scheduler), scheduler.entries.len()), (vec![1], 0));
    }

    #[test]
    fn a_cancel_takes_effect_within_a_step() {
        let mut scheduler = scheduler(2, &[course('a', 9, 1); 3]);
        assert_eq!(scheduler.schedule(&[id(0), id(1), id(2)]), [id(0), id(1)]);
        assert_eq!(scheduler.abort(|id| id.number != 1), [(id(0), Status::Aborted), (id(2), Status::Aborted)]);
        assert_eq!(scheduler.update(id(0), Ok(Some(1))), None);
        assert_eq!((turn(&mut scheduler), scheduler.entries.len()), (vec![1], 1));
    }

    #[test]
    fn one_shape_batches_at_different_steps_up_to_the_limit() {
        let mut scheduler = scheduler(5, &[course('a', 4, 2)]);
        turn(&mut scheduler);
        for (number, shape) in [(1, 'b'), (2, 'a'), (3, 'a')] {
            scheduler.admit(id(number), course(shape, 4, 2)).unwrap();
        }
        assert_eq!(turn(&mut scheduler), [0, 2]);
    }

    #[test]
    fn a_request_that_is_not_ready_sits_out_alone() {
        let mut scheduler = scheduler(9, &[course('a', 4, 1); 2]);
        turn(&mut scheduler);
        assert_eq!(scheduler.schedule(&[id(1), id(7)]), [id(1)]);
        assert_eq!(scheduler.status(id(0)), Some(&Status::Preempted));
    }

    #[test]
    fn a_short_job_overtakes_a_long_one_between_steps() {
        let mut scheduler = scheduler(1, &[course('a', 50, 100)]);
        turn(&mut scheduler);
        scheduler.admit(id(1), course('b', 50, 5)).unwrap();
        assert!((0..50).all(|_| turn(&mut scheduler) == [1]));
        assert_eq!(scheduler.status(id(0)), Some(&Status::Preempted));
        assert_eq!((turn(&mut scheduler), scheduler.status(id(0))), (vec![0], Some(&Status::Running)));
    }

    #[test]
    fn equal_jobs_that_cannot_share_a_step_run_in_order_of_arrival() {
        let mut scheduler = scheduler(1, &[course('a', 5, 2); 2]);
        assert_eq!((0..10).flat_map(|_| turn(&mut scheduler)).collect::<Vec<_>>(), [[0; 5], [1; 5]].concat());
    }

    #[test]
    fn long_jobs_finish_under_an_endless_stream_of_short_ones() {
        let mut scheduler = scheduler(1, &[course('a', 10, 2), course('b', 5, 2)]);
        for number in 2..2 + 15 * (2 * OVERTAKING + 1) {
            scheduler.admit(id(number), course('c', 1, 1)).unwrap();
            turn(&mut scheduler);
        }
        assert_eq!([0, 1].map(|number| scheduler.status(id(number))), [None, None]);
    }
}
