//! Whisper's log-mel spectrum, on the host.

use plane::Media;
use tch::{Device, Kind, Tensor};

pub struct Mel {
    /// `[bins, frequencies]`
    filters: Tensor,
    /// The transform's window.
    taper: Tensor,
    hop: i64,
}

/// Triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz.
fn mel_filters(bins: i64, fft: i64) -> Tensor {
    let (nyquist, growth) = (f64::from(Media::SAMPLE_RATE) / 2.0, 6.4f64.ln() / 27.0);
    let top = 15.0 + (nyquist / 1000.0).ln() / growth;
    let corner = |index: i64| match top * index as f64 / (bins + 1) as f64 {
        mel if mel < 15.0 => mel * 1000.0 / 15.0,
        mel => 1000.0 * (growth * (mel - 15.0)).exp(),
    };
    let filter = |bin| {
        let [low, peak, high] = [bin, bin + 1, bin + 2].map(corner);
        (0..=fft / 2).map(move |index| {
            let hertz = nyquist * index as f64 / (fft / 2) as f64;
            (((hertz - low) / (peak - low)).min((high - hertz) / (high - peak)).max(0.0) * 2.0 / (high - low)) as f32
        })
    };
    Tensor::from_slice(&(0..bins).flat_map(filter).collect::<Vec<_>>()).view([bins, -1])
}

impl Mel {
    pub fn new(bins: i64, fft: i64, hop: i64) -> Self {
        Self { filters: mel_filters(bins, fft), taper: Tensor::hann_window(fft, (Kind::Float, Device::Cpu)), hop }
    }

    /// `[bins, frames]`, of the samples and then silence up to the length `padded`.
    pub fn spectrum(&self, samples: &Tensor, padded: i64) -> Tensor {
        let (length, fft) = (samples.size()[0], self.taper.size()[0]);
        // Frames of nothing but padding are all alike, so only the first few are computed.
        let computed = samples.constant_pad_nd([0, (padded - length).min(fft + 2 * self.hop)]);
        let frames = computed.unsqueeze(0).reflection_pad1d([fft / 2, fft / 2]).get(0).unfold(0, fft, self.hop);
        let power = (frames.slice(0, 0, -1, 1) * &self.taper).fft_rfft(None, 1, "backward").abs().square();
        let level = self.filters.mm(&power.tr()).clamp_min(1e-10).log10();
        let level = (level.maximum(&(level.max() - 8.0)) + 4.0) / 4.0;
        level.replication_pad1d([0, padded / self.hop - level.size()[1]])
    }
}
