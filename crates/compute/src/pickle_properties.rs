//! What holds for any bytes that are given as a torch file, or as its pickle.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use anyhow::Result;
use tch::Tensor;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::pickle::read;
use crate::fuzzing::{Target, within_memory};

pub const TARGET: Target = Target { seeds, check: tensors_lie_within_their_file };

/// From `torch.save`: the state dict of `Linear(2, 2)`, as a transposed `weight` and a `bias` on one storage.
const STATE_DICT: &[u8] = b"\
    \x80\x02ccollections\nOrderedDict\nq\x00)Rq\x01(X\x06\x00\x00\x00weightq\x02ctorch._utils\n_rebuild_tenso\
    r_v2\nq\x03((X\x07\x00\x00\x00storageq\x04ctorch\nFloatStorage\nq\x05X\x01\x00\x00\x000q\x06X\x03\x00\x00\
    \x00cpuq\x07K\x06tq\x08QK\x00K\x02K\x02\x86q\x09K\x01K\x02\x86q\n\x89h\x00)Rq\x0btq\x0cRq\x0dX\x04\x00\x00\
    \x00biasq\x0eh\x03((h\x04h\x05h\x06h\x07K\x06tq\x0fQK\x04K\x02\x85q\x10K\x01\x85q\x11\x89h\x00)Rq\x12tq\x13\
    Rq\x14u}q\x15X\x09\x00\x00\x00_metadataq\x16h\x00)Rq\x17X\x00\x00\x00\x00q\x18}q\x19X\x07\x00\x00\x00vers\
    ionq\x1aK\x01sssb.";
/// Every byte of the storage, so that a value from anywhere else shows.
const FILLING: u8 = 0x3c;

/// The pickle of a storage of six values, viewed at this shape and these strides. It keeps its call in slots 0 and 1.
fn view(shape: &[u8], strides: &[u8]) -> Vec<u8> {
    let storage = b"ctorch._utils\n_rebuild_tensor_v2\nq\x00((Nctorch\nFloatStorage\nX\x01\x00\x00\x000NK\x06tQK\x00(";
    [storage, shape, b"t(", strides, b"ttq\x01R"].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let (tensor, huge) = (view(b"K\x03K\x02", b"K\x02K\x01"), b"J\xff\xff\xff\x7f".repeat(2));
    let (ones, long_name) = (b"K\x01".repeat(2000), [&b"X\x00\x20\x00\x00"[..], &[b'a'; 0x2000]].concat());
    vec![
        STATE_DICT.into(),
        archive(STATE_DICT, &[FILLING; 24]),
        [&tensor[..], b"."].concat(),
        // Each of these stands for far more than it holds.
        [&view(&huge, b"K\x00K\x00")[..], b"."].concat(),
        [view(&ones, &ones), b"h\x00h\x01R".repeat(500), b".".into()].concat(),
        [&b"}("[..], &long_name, b"q\x02", &tensor, b"q\x03", &b"h\x02h\x03".repeat(1000), b"u."].concat(),
    ]
}

fn archive(program: &[u8], storage: &[u8]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("any/data.pkl", program), ("any/data/0", storage)] {
        archive.start_file(name, SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn read_bytes(file: &[u8]) -> Result<BTreeMap<String, Tensor>> {
    within_memory((1 << 20) + 256 * file.len(), || read(Cursor::new(file)))
}

fn tensors_lie_within_their_file(input: &[u8]) {
    let is_archive = input.starts_with(b"PK");
    let file = if is_archive { input.into() } else { archive(input, &[FILLING; 24]) };
    for tensor in read_bytes(&file).unwrap_or_default().values() {
        assert!(tensor.numel() <= file.len() && tensor.dim() <= 16);
        let mut bytes = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
        tensor.copy_data_u8(&mut bytes, tensor.numel());
        assert!(is_archive || bytes.iter().all(|&byte| byte == FILLING));
    }
}

#[test]
fn any_file_is_refused_or_gives_tensors_that_lie_within_it() {
    TARGET.test(5000);
}

#[test]
fn a_state_dict_gives_its_views_by_name() {
    let tensors = read_bytes(&archive(STATE_DICT, bytemuck::cast_slice(&[0f32, 1.0, 2.0, 3.0, 4.0, 5.0]))).unwrap();
    assert_eq!(tensors.len(), 2);
    assert_eq!(tensors["weight"], Tensor::from_slice2(&[[0f32, 2.0], [1.0, 3.0]]));
    assert_eq!(tensors["bias"], Tensor::from_slice(&[4f32, 5.0]));
}

#[test]
fn other_objects_and_cut_files_are_errors() {
    let problem = |program, storage| read_bytes(&archive(program, storage)).unwrap_err().to_string();
    assert!(problem(b"\x80\x02cdatetime\ndate\n)R.", &[]).contains("`datetime.date`"));
    assert!(problem(STATE_DICT, &[0; 20]).contains("20 bytes for 6 values"));
    assert!((0..STATE_DICT.len()).all(|end| problem(&STATE_DICT[..end], &[0; 24]).contains("damaged")));
    let file = archive(STATE_DICT, &[0; 24]);
    assert!((0..file.len()).all(|end| read_bytes(&file[..end]).unwrap_err().to_string().contains("incomplete")));
}
