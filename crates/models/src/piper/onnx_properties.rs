//! What holds for any bytes that are given as an ONNX file.

use std::collections::BTreeMap;

use super::onnx::decode;
use crate::fuzzing::{Target, within_memory};

pub const TARGET: Target = Target { seeds: || vec![model(&[7; 24]), model(&[])], check };

fn field(number: u8, content: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(content.len(), &mut bytes).unwrap();
    [&bytes, content].concat()
}

/// A convolution whose weight the exporter renamed. `values` are rows of three f32.
fn model(values: &[u8]) -> Vec<u8> {
    let node = [field(1, b"x"), field(1, b"onnx::Conv_7"), field(3, b"/dec/ups.0/Conv"), field(4, b"Conv")].concat();
    let (shape, float) = (field(1, &[(values.len() / 12) as u8, 3]), vec![2 << 3, 1]);
    let weight = [shape, float, field(8, b"onnx::Conv_7"), field(9, values)].concat();
    field(7, &[field(1, &node), field(5, &weight)].concat())
}

/// The bytes of each tensor.
fn read(file: &[u8]) -> Option<BTreeMap<String, Vec<u8>>> {
    let tensors = within_memory((1 << 16) + 256 * file.len(), || decode(file.to_vec().into(), &[""])).ok()?;
    let bytes = |(name, tensor): (_, tch::Tensor)| {
        assert!(4 * tensor.numel() <= file.len());
        let mut bytes = vec![0; 4 * tensor.numel()];
        tensor.copy_data_u8(&mut bytes, tensor.numel());
        (name, bytes)
    };
    Some(tensors.into_iter().map(bytes).collect())
}

fn check(input: &[u8]) {
    for bytes in read(input).unwrap_or_default().values().filter(|bytes| !bytes.is_empty()) {
        assert!(input.windows(bytes.len()).any(|part| part == bytes), "a tensor's values are not from the file");
    }
    let values = &input[..input.len().min(1200) / 12 * 12];
    let file = model(values);
    assert_eq!(read(&file), Some([("dec.ups.0.weight".into(), values.into())].into()));
    assert_eq!(read(&file[..input.len() % file.len()]), None, "a cut file was taken");
}

#[test]
fn any_file_is_refused_or_gives_its_own_values() {
    TARGET.test(5000);
}
