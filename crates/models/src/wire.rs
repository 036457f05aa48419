//! Tensors to and from their form on a link.

use anyhow::{Result, bail};
use compute::Staged;
use plane::{Dtype, Measured, RawTensor};
use tch::{Kind, Tensor};

const TYPES: [(Dtype, Kind); 4] =
    [(Dtype::U8, Kind::Uint8), (Dtype::I64, Kind::Int64), (Dtype::Bf16, Kind::BFloat16), (Dtype::F32, Kind::Float)];

/// Copies a tensor off a link, if it has this type and rows of this shape.
pub fn receive(raw: &RawTensor, kind: Kind, row: &[i64]) -> Result<Tensor> {
    let shape: Vec<i64> = raw.shape.iter().map(|&size| size.into()).collect();
    if !TYPES.contains(&(raw.dtype, kind)) || shape.get(1..) != Some(row) || raw.bytes() != raw.data.len() as u64 {
        bail!("got a {:?} tensor of shape {shape:?}, and takes {kind:?} with rows of {row:?}", raw.dtype);
    }
    Ok(Tensor::f_from_data_size(&raw.data, &shape, kind)?)
}

/// The same for activations, which come in the type that their producer computes in.
pub fn receive_activations(raw: &RawTensor, row: &[i64]) -> Result<Tensor> {
    receive(raw, if raw.dtype == Dtype::Bf16 { Kind::BFloat16 } else { Kind::Float }, row)
}

/// An output whose copy to the host has started.
pub struct Outgoing {
    staged: Staged,
    /// Without its data.
    raw: RawTensor,
}

impl Outgoing {
    pub fn start(tensor: Tensor) -> Result<Self> {
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, kind)| *kind == tensor.kind()) else {
            bail!("a link cannot carry a {:?} tensor", tensor.kind());
        };
        let shape = tensor.size().into_iter().map(u32::try_from).collect::<Result<_, _>>()?;
        Ok(Self { staged: Staged::start(&tensor)?, raw: RawTensor { dtype, shape, data: Default::default() } })
    }

    pub fn finish(self) -> Result<RawTensor> {
        Ok(RawTensor { data: self.staged.into_bytes()?.into(), ..self.raw })
    }
}

impl Measured for Outgoing {
    fn rows(&self) -> u64 {
        self.raw.rows()
    }

    fn bytes(&self) -> u64 {
        self.raw.bytes()
    }
}
