//! Resamples a stream, with the filter's delay trimmed and its tail flushed.

use anyhow::Result;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

pub struct Resampler {
    filter: Fft<f32>,
    rates: (u64, u64),
    pending: Vec<f32>,
    /// Outputs still to drop as the filter's delay.
    delay: usize,
    taken: u64,
    given: u64,
}

impl Resampler {
    pub fn new(from: u32, to: u32) -> Result<Self> {
        let filter = Fft::new(from as usize, to as usize, 512, 1, FixedSync::Both)?;
        Ok(Self {
            delay: filter.output_delay(),
            filter,
            rates: (from.into(), to.into()),
            pending: Vec::new(),
            taken: 0,
            given: 0,
        })
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<Vec<f32>> {
        self.taken += samples.len() as u64;
        self.filter(samples)
    }

    pub fn finish(&mut self) -> Result<Vec<f32>> {
        let owed = ((self.taken * self.rates.1).div_ceil(self.rates.0) - self.given) as usize;
        let mut tail = Vec::new();
        while tail.len() < owed {
            tail.extend(self.filter(&vec![0.0; self.filter.input_frames_next()])?);
        }
        tail.truncate(owed);
        Ok(tail)
    }

    fn filter(&mut self, samples: &[f32]) -> Result<Vec<f32>> {
        self.pending.extend(samples);
        let (block_in, block_out) = (self.filter.input_frames_next(), self.filter.output_frames_next());
        let blocks = self.pending.len() / block_in;
        let mut output = vec![0.0; blocks * block_out];
        for (from, to) in self.pending.chunks_exact(block_in).zip(output.chunks_exact_mut(block_out)) {
            let (from, mut to) =
                (InterleavedSlice::new(from, 1, block_in)?, InterleavedSlice::new_mut(to, 1, block_out)?);
            self.filter.process_into_buffer(&from, &mut to, None)?;
        }
        self.pending.drain(..blocks * block_in);
        self.delay -= output.drain(..self.delay.min(output.len())).len();
        self.given += output.len() as u64;
        Ok(output)
    }
}
