//! A checkpoint's tensors, handed out by name and checked against the shape that the model expects.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use crate::{Noise, Placement};

pub struct Checkpoint {
    /// What errors call this checkpoint.
    label: String,
    placement: Placement,
    source: Source,
    /// They may be views of `maps`, and never leave without being copied.
    tensors: BTreeMap<String, Tensor>,
    maps: Vec<Mmap>,
    asked: RefCell<BTreeMap<String, Vec<i64>>>,
}

enum Source {
    Stored,
    /// Noise on the device, from which every tensor is cut. Stages that load side by side cannot share torch's
    /// generator: its draws would depend on timing, and fail while another thread captures a graph.
    Random(Tensor),
    Hollow,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Maps `{stem}.safetensors`, or the shards that its index lists.
    pub fn open(folder: &Path, stem: &str, placement: Placement) -> Result<Self> {
        let index = folder.join(format!("{stem}.safetensors.index.json"));
        let files =
            if index.exists() { Self::shards(&index)? } else { BTreeSet::from([format!("{stem}.safetensors")]) };
        let mut checkpoint = Self::from_tensors(folder.display(), BTreeMap::new(), placement);
        for path in files.iter().map(|file| folder.join(file)) {
            checkpoint.map(&path).with_context(|| format!("cannot read the weights in {}", path.display()))?;
        }
        Ok(checkpoint)
    }

    /// The names of the files that an index lists.
    pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
        let text = crate::read_text(index)?;
        let read = || -> Result<_> {
            let files: BTreeSet<_> = serde_json::from_str::<Index>(&text)?.weight_map.into_values().collect();
            ensure!(files.iter().all(|file| !file.contains('/')), "a shard lies outside the index's folder");
            Ok(files)
        };
        read().with_context(|| format!("cannot read {}", index.display()))
    }

    pub fn from_tensors(label: impl Display, tensors: BTreeMap<String, Tensor>, placement: Placement) -> Self {
        Self {
            label: label.to_string(),
            placement,
            source: Source::Stored,
            tensors,
            maps: Vec::new(),
            asked: RefCell::default(),
        }
    }

    /// Made-up weights, the same in every process.
    pub fn random(placement: Placement) -> Self {
        let noise = Noise::new(0).normal(&[1 << 22]).to(placement.device);
        Self { source: Source::Random(noise), ..Self::from_tensors("random weights", BTreeMap::new(), placement) }
    }

    /// Tensors with a shape and no memory. Loading a model of any size from it shows what the model asks for.
    pub fn hollow() -> Self {
        Self { source: Source::Hollow, ..Self::from_tensors("hollow weights", BTreeMap::new(), Placement::CPU) }
    }

    /// The name and shape of every tensor that was asked for.
    pub fn asked(&self) -> BTreeMap<String, Vec<i64>> {
        self.asked.borrow().clone()
    }

    fn map(&mut self, path: &Path) -> Result<()> {
        // SAFETY: the map is only read, and only while the model loads. Checkpoints are not rewritten in place.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        let file = SafeTensors::deserialize(&map).context("the file is damaged or incomplete")?;
        let mut views = Vec::new();
        for (name, view) in file.iter() {
            let kind = match view.dtype() {
                Dtype::F32 => Kind::Float,
                Dtype::F16 => Kind::Half,
                Dtype::BF16 => Kind::BFloat16,
                other => bail!("`{name}` has the type {other}; only F32, F16 and BF16 are supported"),
            };
            let shape: Vec<i64> = view.shape().iter().map(|&size| size as i64).collect();
            // SAFETY: safetensors checked that the data fills the shape, and `self` keeps the map for as long as the view.
            let flat =
                unsafe { Tensor::from_blob(view.data().as_ptr(), &[shape.iter().product()], &[1], kind, Device::Cpu) };
            views.push((name.to_owned(), flat.view(&shape[..])));
        }
        self.tensors.extend(views);
        self.maps.push(map);
        Ok(())
    }

    pub fn root(&self) -> Weights<'_> {
        Weights { checkpoint: self, prefix: String::new(), scales: Rc::default() }
    }

    /// Fails if the model left a tensor that it `should_use`: the config then describes another architecture.
    pub fn check_all_used(&self, should_use: impl Fn(&str) -> bool) -> Result<()> {
        let asked = self.asked.borrow();
        match self.tensors.keys().find(|name| should_use(name) && !asked.contains_key(*name)) {
            Some(name) => bail!("{} has the tensor `{name}`, for which the model has no place", self.label),
            None => Ok(()),
        }
    }
}

/// The tensors under one prefix.
pub struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    prefix: String,
    /// The prefix of a layer, and a factor for each of its outputs.
    scales: Rc<[(String, Tensor)]>,
}

impl Weights<'_> {
    pub fn at(&self, name: impl Display) -> Self {
        Self { checkpoint: self.checkpoint, prefix: format!("{}{name}.", self.prefix), scales: self.scales.clone() }
    }

    /// The same, but the named layers load with these f32 factors folded into their outputs.
    pub fn scaling<const COUNT: usize>(&self, layers: [(&str, Tensor); COUNT]) -> Self {
        let scales = layers.map(|(name, scale)| (self.at(name).prefix, scale)).into();
        Self { checkpoint: self.checkpoint, prefix: self.prefix.clone(), scales }
    }

    pub fn placement(&self) -> Placement {
        self.checkpoint.placement
    }

    /// A tensor in the type of activations.
    pub fn get(&self, name: &str, shape: &[i64]) -> Result<Tensor> {
        self.load(name, shape, |_| self.placement().kind())
    }

    /// A tensor that keeps this type under any placement.
    pub fn get_as(&self, name: &str, shape: &[i64], kind: Kind) -> Result<Tensor> {
        self.load(name, shape, |_| kind)
    }

    /// A tensor for a [`Linear`](crate::Linear) or a lookup. The CPU kernel widens bf16 as it reads, so there bf16 stays.
    pub fn matrix(&self, name: &str, shape: &[i64]) -> Result<Tensor> {
        let Placement { device, bf16 } = self.placement();
        self.load(name, shape, |stored| match bf16 || (stored == Kind::BFloat16 && device == Device::Cpu) {
            true => Kind::BFloat16,
            false => Kind::Float,
        })
    }

    /// A table for lookups. A made-up one is loud enough to outweigh what layers add, so that rows stay unlike each
    /// other, and spread evenly over experts.
    pub fn embeddings(&self, name: &str, rows: i64, width: i64) -> Result<Tensor> {
        let mut table = self.matrix(name, &[rows, width])?;
        if matches!(self.checkpoint.source, Source::Random(_)) {
            table *= 8.0 * (width as f64).sqrt();
        }
        Ok(table)
    }

    /// `[names, outputs, inputs]`, in the type of activations. Each matrix goes from its shard straight to its place.
    pub fn stack(&self, names: &[String], [outputs, inputs]: [i64; 2]) -> Result<Tensor> {
        let stored = names.iter().map(|name| self.ask(name, &[outputs, inputs])).collect::<Result<Vec<_>>>()?;
        let shape = [names.len() as i64, outputs, inputs];
        if self.is_hollow() {
            return Ok(crate::cpu::hollow(&shape));
        }
        let mut stack = Tensor::f_empty(shape, self.placement().options())?;
        if let Source::Random(noise) = &self.checkpoint.source {
            stack.view([-1, inputs]).f_copy_(&self.cut(noise, &names[0], shape[0] * outputs, inputs)?)?;
            return Ok(stack.f_div_scalar_((inputs as f64).sqrt())?);
        }
        (0..).zip(stored.into_iter().flatten()).try_for_each(|(index, matrix)| stack.get(index).f_copy_(matrix))?;
        Ok(stack)
    }

    /// Whether tensors have only a shape, which some operations cannot take.
    pub fn is_hollow(&self) -> bool {
        matches!(self.checkpoint.source, Source::Hollow)
    }

    /// Notes that a tensor is wanted, and gives it if the checkpoint is a stored one.
    fn ask(&self, name: &str, shape: &[i64]) -> Result<Option<&Tensor>> {
        let Checkpoint { label, source, tensors, asked, .. } = self.checkpoint;
        let name = format!("{}{name}", self.prefix);
        asked.borrow_mut().insert(name.clone(), shape.into());
        let Source::Stored = source else { return Ok(None) };
        let stored = tensors.get(&name).with_context(|| format!("{label} lacks the tensor `{name}`"))?;
        ensure!(
            stored.size() == shape,
            "`{name}` in {label} has the shape {:?}, and should have {shape:?}",
            stored.size()
        );
        Ok(Some(stored))
    }

    fn load(&self, name: &str, shape: &[i64], kind: impl Fn(Kind) -> Kind) -> Result<Tensor> {
        let device = self.placement().device;
        let tensor = match (self.ask(name, shape)?, &self.checkpoint.source) {
            (Some(stored), _) => stored.f_to_device_(device, kind(stored.kind()), false, true)?,
            (None, Source::Random(noise)) => self.made_up(noise, name, shape)?.to_kind(kind(Kind::BFloat16)),
            (None, _) => return Ok(crate::cpu::hollow(shape)),
        };
        Ok(match self.scales.iter().find(|(layer, _)| *layer == self.prefix) {
            Some((_, scale)) => {
                (tensor.view([shape[0], -1]) * scale.unsqueeze(1)).view(shape).to_kind(self.placement().kind())
            }
            None => tensor,
        })
    }

    /// Scaled so that activations keep their size from layer to layer.
    fn made_up(&self, noise: &Tensor, name: &str, shape: &[i64]) -> Result<Tensor> {
        let inputs = shape.iter().skip(1).product();
        let noise = self.cut(noise, name, shape.first().copied().unwrap_or(1), inputs)?;
        let values = match shape {
            [_, _, ..] => noise / (inputs as f64).sqrt(),
            _ if name.ends_with("bias") => noise * 0.02,
            _ => noise * 0.02 + 1.0,
        };
        Ok(values.contiguous().view(shape))
    }

    /// A view of the noise, from a place that the name decides. The rows of a large one overlap, and are still unalike.
    fn cut(&self, noise: &Tensor, name: &str, rows: i64, width: i64) -> Result<Tensor> {
        let half = noise.numel() as i64 / 2;
        let start =
            BuildHasherDefault::<DefaultHasher>::default().hash_one(format!("{}{name}", self.prefix)) % half as u64;
        Ok(noise.f_as_strided([rows, width], [((half - width) / rows.max(1)).min(width).max(1), 1], start as i64)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Linear;

    #[test]
    fn a_hollow_checkpoint_lists_what_a_model_too_large_for_memory_asks_for() {
        let checkpoint = Checkpoint::hollow();
        Linear::load(&checkpoint.root().at("mlp"), &[("gate", 1 << 22), ("up", 5)], 1 << 20, false).unwrap();
        let expected = [("mlp.gate.weight".into(), vec![1 << 22, 1 << 20]), ("mlp.up.weight".into(), vec![5, 1 << 20])];
        assert_eq!(checkpoint.asked(), expected.into());
    }
}
