//! What a client measured, and the summary of a run.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::Workload;

/// Times are seconds since the request was sent.
#[derive(Default)]
pub struct Timing {
    first_token: Option<f64>,
    last_token: f64,
    first_audio: Option<f64>,
    audio_seconds: f64,
    /// When a player that started on the first chunk would finish what it has.
    played_until: f64,
    /// The silences that this player would have had.
    underruns: Vec<f64>,
    pub tokens: u64,
    pub total: f64,
}

impl Timing {
    pub fn read_text(&mut self, now: f64) {
        self.first_token.get_or_insert(now);
        self.last_token = now;
    }

    pub fn hear(&mut self, now: f64, seconds: f64) {
        if self.first_audio.is_some() && now > self.played_until {
            self.underruns.push(now - self.played_until);
        }
        self.first_audio.get_or_insert(now);
        self.played_until = self.played_until.max(now) + seconds;
        self.audio_seconds += seconds;
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    p99: f64,
}

impl Percentiles {
    /// By nearest rank.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let at = |percent: usize| values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)? })
    }
}

#[derive(Serialize)]
pub struct Summary {
    workload: Workload,
    clients: usize,
    pub completed: usize,
    pub refused: usize,
    pub errors: Vec<String>,
    pub seconds: f64,
    first_token_ms: Option<Percentiles>,
    pub first_audio_ms: Option<Percentiles>,
    latency_ms: Option<Percentiles>,
    /// Of one client, between its first token and its last.
    decode_tokens_per_second: Option<Percentiles>,
    pub real_time_factor: Option<Percentiles>,
    tokens_per_second: f64,
    pub audio_seconds_per_second: f64,
    pub underruns: usize,
    longest_underrun_ms: f64,
}

impl Summary {
    pub fn new(workload: Workload, clients: usize, seconds: f64, outcomes: Vec<Result<Option<Timing>>>) -> Self {
        let timings: Vec<_> = outcomes.iter().flatten().flatten().collect();
        let spread =
            |measure: fn(&Timing) -> Option<f64>| Percentiles::of(timings.iter().filter_map(|timing| measure(timing)));
        let underruns = timings.iter().flat_map(|timing| &timing.underruns);
        Self {
            workload,
            clients,
            completed: timings.len(),
            refused: outcomes.iter().flatten().count() - timings.len(),
            errors: outcomes.iter().filter_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?))).collect(),
            seconds,
            first_token_ms: spread(|timing| Some(timing.first_token? * 1e3)),
            first_audio_ms: spread(|timing| Some(timing.first_audio? * 1e3)),
            latency_ms: spread(|timing| Some(timing.total * 1e3)),
            decode_tokens_per_second: spread(|timing| {
                Some((timing.tokens as f64 - 1.0) / (timing.last_token - timing.first_token?))
                    .filter(|rate| rate.is_finite())
            }),
            real_time_factor: spread(|timing| timing.first_audio.map(|_| timing.total / timing.audio_seconds)),
            tokens_per_second: timings.iter().map(|timing| timing.tokens).sum::<u64>() as f64 / seconds,
            audio_seconds_per_second: timings.iter().map(|timing| timing.audio_seconds).sum::<f64>() / seconds,
            underruns: underruns.clone().count(),
            longest_underrun_ms: underruns.copied().fold(0.0, f64::max) * 1e3,
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { clients, completed, refused, seconds, .. } = self;
        writeln!(
            f,
            "{clients} clients: {completed} completed, {refused} refused, {} failed in {seconds:.1} s",
            self.errors.len()
        )?;
        writeln!(f, "  {:24}{:>10}{:>10}{:>10}", "", "p50", "p90", "p99")?;
        let rows = [
            ("first token, ms", &self.first_token_ms, 1),
            ("first audio, ms", &self.first_audio_ms, 1),
            ("whole reply, ms", &self.latency_ms, 1),
            ("tokens/s of one client", &self.decode_tokens_per_second, 1),
            ("real-time factor", &self.real_time_factor, 4),
        ];
        for (name, spread, digits) in rows {
            if let Some(Percentiles { p50, p90, p99 }) = spread {
                writeln!(f, "  {name:24}{p50:>10.digits$}{p90:>10.digits$}{p99:>10.digits$}")?;
            }
        }
        if self.first_token_ms.is_some() {
            writeln!(f, "  throughput: {:.1} tokens/s", self.tokens_per_second)?;
        }
        if self.first_audio_ms.is_some() {
            writeln!(f, "  throughput: {:.1} s of audio a second", self.audio_seconds_per_second)?;
            writeln!(f, "  player underruns: {}, the longest {:.0} ms", self.underruns, self.longest_underrun_ms)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_player_runs_dry_only_when_a_chunk_is_later_than_the_audio_before_it() {
        let mut timing = Timing::default();
        [(1.0, 0.5), (1.25, 0.5), (2.25, 1.0), (3.0, 1.0)]
            .into_iter()
            .for_each(|(now, seconds)| timing.hear(now, seconds));
        assert_eq!((timing.first_audio, timing.underruns, timing.audio_seconds), (Some(1.0), vec![0.25], 3.0));
    }

    #[test]
    fn percentiles_are_by_nearest_rank() {
        assert_eq!(
            Percentiles::of((1..=20).rev().map(f64::from)),
            Some(Percentiles { p50: 10.0, p90: 18.0, p99: 20.0 })
        );
        assert_eq!(Percentiles::of([]), None);
    }
}
