//! `tests/test_formats.py` has other programs decode these formats.

use std::io::{Read, pipe};

use super::AudioFormat::*;
use super::*;

fn chirp(count: usize) -> Vec<f32> {
    (0..count).map(|at| 0.5 * ((at * at) as f64 * 1e-5).sin() as f32).collect()
}

fn encode(format: AudioFormat, rate: u32, samples: &[f32], chunk: usize) -> Vec<u8> {
    let (mut file, mut bytes) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
    let mut encoder = AudioEncoder::new(format, rate, file.reopen().unwrap()).unwrap();
    samples.chunks(chunk).for_each(|chunk| encoder.push(chunk).unwrap());
    encoder.finish().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn bytes_depend_on_the_samples_alone() {
    for format in [Mp3, Opus, Aac, Flac, Wav, Pcm] {
        let whole = encode(format, 24_000, &chirp(30_000), 30_000);
        let is_same = |&chunk: &usize| encode(format, 24_000, &chirp(30_000), chunk) == whole;
        assert!([1, 256, 7001].iter().all(is_same), "{format:?}");
    }
}

#[test]
fn a_quarter_of_a_second_gives_frames_before_more_comes() {
    for format in [Mp3, Opus, Aac, Flac, Wav, Pcm] {
        let (mut reader, writer) = pipe().unwrap();
        let (mut encoder, (done, read)) =
            (AudioEncoder::new(format, 24_000, writer).unwrap(), std::sync::mpsc::channel());
        encoder.push(&chirp(6000)).unwrap();
        std::thread::spawn(move || done.send(reader.read_exact(&mut [0; 200]).is_ok()));
        assert_eq!(read.recv_timeout(std::time::Duration::from_secs(60)), Ok(true), "{format:?}");
    }
}

#[test]
fn opus_ends_on_the_last_sample() {
    for (rate, count) in Opus.rates().iter().flat_map(|&rate| [1, 804, 959, 960, 2724, 5000].map(|count| (rate, count)))
    {
        let mut reader = ogg::PacketReader::new(std::io::Cursor::new(encode(Opus, rate, &chirp(count), 700)));
        let packets: Vec<_> = std::iter::from_fn(|| reader.read_packet().unwrap()).collect();
        let (pre_skip, last) =
            (u16::from_le_bytes([packets[0].data[10], packets[0].data[11]]), &packets[packets.len() - 1]);
        assert!(last.last_in_stream());
        assert_eq!(last.absgp_page() - u64::from(pre_skip), count as u64 * 48_000 / u64::from(rate));
        assert_eq!(last.absgp_page().div_ceil(960), packets.len() as u64 - 2);
    }
}

#[test]
fn a_sealed_flac_has_its_true_length() {
    for count in (1..=1100).chain([2048, 130 * 1024 + 77, 2100 * 1024 + 577]) {
        let mut file = encode(Flac, 22_050, &chirp(count), 5000);
        assert_eq!(file[22..26], [0; 4]);
        Flac.seal(&mut file);
        assert_eq!(file[22..26], (count as u32).to_be_bytes());
    }
}

#[test]
fn a_streamed_wav_has_open_sizes_and_a_sealed_one_true_sizes() {
    let mut file = encode(Wav, 22_050, &[0.5, -2.0, 2.0], 2);
    assert_eq!((&file[4..8], &file[40..44], wav::rate(&file)), (&[255; 4][..], &[255; 4][..], Some(22_050)));
    Wav.seal(&mut file);
    assert_eq!((&file[4..8], &file[40..]), (&[42, 0, 0, 0][..], &[6, 0, 0, 0, 0, 64, 0, 128, 255, 127][..]));
}
