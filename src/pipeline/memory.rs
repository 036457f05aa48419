//! Splits each device's memory between the stages on it.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use models::Footprint;
use tch::Device;

use super::{Pipeline, config};
use crate::hub;

/// A CUDA context, and the libraries that a process loads into it.
const PROCESS_BYTES: u64 = 1 << 30;
const LEAST_CACHE_TOKENS: u64 = 4096;

struct Claim {
    stage: String,
    worker: String,
    replicas: u64,
    footprint: Footprint,
    cache_tokens: Option<NonZeroU32>,
}

impl Claim {
    fn bytes(&self, default_tokens: u64) -> u64 {
        let tokens = self.cache_tokens.map_or(default_tokens, |tokens| tokens.get().into());
        self.replicas * (self.footprint.weights + self.footprint.workspace + tokens * self.footprint.per_cache_token)
    }
}

impl Pipeline {
    /// Sets `cache_tokens` where it is left out, or refuses stages that cannot fit. The plan is for the stages of one
    /// `worker`, or else for every replica of every stage.
    pub fn plan_memory(&mut self, worker: Option<&[String]>) -> Result<()> {
        let mut devices: Vec<(Device, Vec<Claim>)> = Vec::new();
        for (process, stages) in self.workers() {
            for stage in stages.into_iter().filter(|stage| worker.is_none_or(|names| names.contains(&stage.name))) {
                let (Some(model), placement) = (&stage.model, self.placement(stage)) else { continue };
                let (family, path) = hub::gather(model, self.config.random_weights)?;
                let Some(footprint) = family.footprint(stage.actor, &path, placement)? else { continue };
                let claim = Claim {
                    stage: stage.name.clone(),
                    worker: if worker.is_some() { String::new() } else { process.clone() },
                    replicas: if worker.is_some() { 1 } else { stage.settings.replicas.get().into() },
                    // On the CPU, memory is taken only as it is used.
                    footprint: if placement.device.is_cuda() {
                        footprint
                    } else {
                        Footprint { workspace: 0, per_cache_token: 0, ..footprint }
                    },
                    cache_tokens: stage.settings.cache_tokens,
                };
                match devices.iter_mut().find(|(device, _)| *device == placement.device) {
                    Some((_, claims)) => claims.push(claim),
                    None => devices.push((placement.device, vec![claim])),
                }
            }
        }
        for (device, claims) in devices {
            let room = share(device, compute::device_memory(device)?, &claims)?;
            for claim in
                claims.iter().filter(|claim| claim.cache_tokens.is_none() && claim.footprint.per_cache_token > 0)
            {
                let tokens = NonZeroU32::new(room.min(claim.footprint.most_cache_tokens) as u32);
                tracing::info!("the {} stage gets a cache of {} tokens", claim.stage, tokens.map_or(0, u32::from));
                let own =
                    self.stages.iter_mut().filter(|stage| stage.name == claim.stage).map(|stage| &mut stage.settings);
                own.chain(self.config.stages.get_mut(&claim.stage)).for_each(|settings| settings.cache_tokens = tokens);
            }
        }
        Ok(())
    }
}

/// The tokens of each cache that has no size of its own. They are equal, since a request passes through them all.
fn share(device: Device, memory: u64, claims: &[Claim]) -> Result<u64> {
    let workers: BTreeSet<_> = claims.iter().map(|claim| (&claim.worker, claim.replicas)).collect();
    let contexts =
        u64::from(device.is_cuda()) * PROCESS_BYTES * workers.iter().map(|(_, replicas)| replicas).sum::<u64>();
    let total = |tokens| contexts + claims.iter().map(|claim| claim.bytes(tokens)).sum::<u64>();
    let least = LEAST_CACHE_TOKENS;
    let need =
        |claim: &Claim| format!("{} {} bytes ({})", claim.stage, claim.bytes(least), HumanBytes(claim.bytes(least)));
    ensure!(
        total(least) <= memory,
        "{} has {} of memory, and its stages need at least {}: {}",
        String::from(config::Device(device)),
        HumanBytes(memory),
        HumanBytes(total(least)),
        claims.iter().map(need).collect::<Vec<_>>().join(", ")
    );
    Ok((memory - total(0)) / (total(1) - total(0)).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn claims(talkers_tokens: u32) -> [Claim; 2] {
        [("thinker", 60, 3 << 15, 0), ("talker", 6, 1 << 15, talkers_tokens)].map(
            |(stage, gib, per_cache_token, tokens)| Claim {
                stage: stage.into(),
                worker: "model".into(),
                replicas: 1,
                footprint: Footprint {
                    weights: gib * GIB,
                    workspace: GIB,
                    per_cache_token,
                    most_cache_tokens: 1 << 20,
                },
                cache_tokens: NonZeroU32::new(tokens),
            },
        )
    }

    #[test]
    fn caches_without_a_size_share_what_is_left() {
        assert_eq!(share(Device::Cuda(0), 77 * GIB, &claims(0)).unwrap(), 1 << 16);
        assert_eq!(share(Device::Cuda(0), 77 * GIB, &claims(5 << 15)).unwrap(), 1 << 15);
    }

    #[test]
    fn a_plan_that_cannot_fit_gives_each_stages_need() {
        let error = share(Device::Cuda(1), 40 * GIB, &claims(0)).unwrap_err().to_string();
        assert!(
            error.starts_with("cuda:1 has 40.00 GiB")
                && error.contains("thinker 65900904448 bytes")
                && error.contains("talker 7650410496 bytes"),
            "{error}"
        );
    }
}
