use std::time::Instant;

use anyhow::ensure;
use models::Course;
use plane::{Job, Need, Order, Orders, RawTensor, Report, Size, Work};
use tch::Tensor;

use super::*;
use crate::runtime::turn;

const STEPS: usize = 7;

/// Counts its steps, and fails any batch that holds a poisoned request.
struct Toy;

struct Count {
    step_index: usize,
    is_poisoned: bool,
}

impl Work for Count {
    fn need(&self) -> Need {
        Need::Credit(200)
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        Ok(())
    }
}

impl Denoise for Count {
    fn course(&self) -> Course {
        Course {
            shape: Size::default(),
            steps: STEPS,
            step_cost: 1,
            step_index: self.step_index,
            has_solver_state: true,
        }
    }

    fn save(&self) -> Result<Tensor> {
        Ok(Tensor::from_slice(&[0f32]))
    }

    fn latents(&self) -> Result<Tensor> {
        self.save()
    }
}

impl Model for Toy {
    type State = Count;

    fn profile(&self) -> Profile {
        Profile::default()
    }

    fn intake(&self) -> Intake<Count> {
        Box::new(|job| {
            Ok(Count { step_index: job.snapshot.map_or(0, |at| at.step_index as usize), is_poisoned: false })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Diffusion for Toy {
    fn batch_cost(&self) -> u64 {
        8
    }

    fn step(&mut self, states: &mut [&mut Count]) -> Result<()> {
        ensure!(states.iter().all(|state| !state.is_poisoned), "poison");
        states.iter_mut().for_each(|state| state.step_index += 1);
        Ok(())
    }
}

#[test]
fn a_snapshot_outside_the_steps_is_refused_at_admission() {
    let admit = |step_index| {
        let snapshot = Some(Snapshot { step_index, state: RawTensor::from(bytes::Bytes::new()) });
        Stepper::new(Toy, "stage").intake()(Job { snapshot, ..Job::default() }).map(drop)
    };
    assert!(admit(STEPS as u32 - 1).is_ok() && admit(STEPS as u32).unwrap_err().message.contains("`step_index`"));
}

#[test]
fn of_one_batch_a_request_fails_and_one_is_cancelled_while_the_third_reports_each_step() {
    let (mut stepper, mut desk, mut orders) = (Stepper::new(Toy, "stage"), Desk::new(None), Orders::default());
    let ids @ [poisoned, cancelled, sound] = [0, 1, 2].map(|number| RequestId { number, attempt: 0 });
    for id in ids {
        orders.push(id, Order::Open(Count { step_index: 3, is_poisoned: id == poisoned }));
        orders.push(id, Order::Limit(10_000));
    }
    desk.obey(Instant::now(), std::mem::take(&mut orders));
    assert_eq!(turn(&mut stepper, &mut desk), 3);
    orders.push(cancelled, Order::Close);
    desk.obey(Instant::now(), orders);
    while turn(&mut stepper, &mut desk) > 0 {}

    let mut said = ids.map(|_| Vec::new());
    for report in desk.take_reports() {
        let (id, words) = match report {
            Report::Failed(id, fault) => (id, fault.message),
            Report::Output(id, chunk) => match chunk.payload {
                Payload::Notice(Notice::Steps { done, .. }) => (id, done.to_string()),
                Payload::Snapshot(snapshot) => (id, format!("saved {}", snapshot.step_index)),
                Payload::Conditioning { name, .. } => (id, name),
                _ => (id, "end".into()),
            },
            _ => continue,
        };
        said[id.number as usize].push(words);
    }
    assert_eq!(said.map(|words| words.join(", ")), ["poison", "4", "4, saved 5, 5, 6, 7, latents, end"]);
    assert!(desk.is_empty() && [poisoned, cancelled, sound].iter().all(|&id| stepper.scheduler.status(id).is_none()));
}
