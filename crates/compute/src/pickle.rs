//! Reads what `torch.save` writes: a zip of raw storages, and a pickle that says how tensors view them.
//!
//! The pickle is read as data. Nothing that it names is imported or called.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tch::{Kind, Tensor};
use zip::ZipArchive;

/// Longer than any shape or call. A pickle can use one tuple many times, so each use must be cheap.
const MAX_TUPLE: usize = 16;

/// The tensors of a saved state dict, on the CPU. A file of one bare tensor gives it the empty name.
pub fn read_torch_file(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let open = || read(File::open(path)?);
    open().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read(mut file: impl Read + Seek) -> Result<BTreeMap<String, Tensor>> {
    let mut unread = file.seek(SeekFrom::End(0))?;
    let mut archive =
        ZipArchive::new(file).context("it is incomplete, or is not the zip archive that torch.save writes")?;
    let names = archive.file_names().collect::<Result<Vec<_>, _>>()?;
    let root = names.iter().find_map(|name| name.strip_suffix("/data.pkl")).context("it has no data.pkl")?.to_owned();
    let mut entry = |name: &str| -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut file = archive.by_name(&format!("{root}/{name}")).with_context(|| format!("it lacks {name}"))?;
        unread = unread.checked_sub(file.read_to_end(&mut bytes)? as u64).context("its entries overlap")?;
        Ok(bytes)
    };
    let program = entry("data.pkl")?;
    let mut reader = Reader { program: &program, ..Reader::default() };
    let saved = reader.run(&mut entry)?;
    match &reader.values[saved] {
        Value::Tensor(tensor) => Ok([(String::new(), tensor.shallow_clone())].into()),
        Value::Dict(items) => {
            let mut tensors = BTreeMap::new();
            for &[key, value] in items.as_chunks().0 {
                let (Value::Text(name), Value::Tensor(tensor)) = (&reader.values[key], &reader.values[value]) else {
                    let name = if let Value::Text(name) = reader.values[key] { name } else { "" };
                    bail!("its entry `{name}` is no named tensor")
                };
                ensure!(tensors.insert(name.to_string(), tensor.shallow_clone()).is_none(), "it has `{name}` twice");
            }
            Ok(tensors)
        }
        _ => bail!("it holds neither a tensor nor a state dict"),
    }
}

/// Containers hold indices into [`Reader::values`], so no file can make them recurse or multiply.
enum Value<'a> {
    Integer(i64),
    Text(&'a str),
    Tuple(Vec<usize>),
    /// Keys and values in turn.
    Dict(Vec<usize>),
    Tensor(Tensor),
    StorageType(Kind),
    MakeDict,
    MakeTensor,
    Ignored,
}

#[derive(Default)]
struct Reader<'a> {
    /// What is still to be read.
    program: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u32, usize>,
    storages: HashMap<&'a str, Tensor>,
}

impl<'a> Reader<'a> {
    /// Takes the part of pickle's protocol 2 that torch uses for tensors and state dicts.
    fn run(&mut self, entry: &mut dyn FnMut(&str) -> Result<Vec<u8>>) -> Result<usize> {
        loop {
            let value = match self.number(1)? as u8 {
                b'.' => return self.top(),
                b'K' => Value::Integer(self.number(1)?.into()),
                b'M' => Value::Integer(self.number(2)?.into()),
                b'J' => Value::Integer(self.number(4)?.cast_signed().into()),
                b'X' => {
                    let length = self.number(4)?;
                    Value::Text(str::from_utf8(self.bytes(length as usize)?)?)
                }
                // None, True and False.
                b'N' | 0x88 | 0x89 => Value::Ignored,
                b'}' => Value::Dict(Vec::new()),
                b')' => Value::Tuple(Vec::new()),
                b't' => {
                    Value::Tuple(Some(self.pop_to_mark()?).filter(|items| items.len() <= MAX_TUPLE).context(DAMAGED)?)
                }
                short_tuple @ 0x85..=0x87 => Value::Tuple(self.pop(usize::from(short_tuple - 0x84))?),
                b'c' => self.global()?,
                b'Q' => self.storage(entry)?,
                b'R' => self.call()?,
                opcode => {
                    self.rearrange(opcode)?;
                    continue;
                }
            };
            self.stack.push(self.values.len());
            self.values.push(value);
        }
    }

    /// The opcodes that make no value.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => ensure!(self.number(1)? == 2, "its pickle does not have protocol 2, which is torch's default"),
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' => {
                let slot = self.number(if opcode == b'q' { 1 } else { 4 })?;
                self.memo.insert(slot, self.top()?);
            }
            b'h' | b'j' => {
                let slot = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&slot).context(DAMAGED)?);
            }
            b's' | b'u' => {
                let items = if opcode == b's' { self.pop(2) } else { self.pop_to_mark() }?;
                let dict = self.top()?;
                let Value::Dict(dict) = &mut self.values[dict] else { bail!(DAMAGED) };
                dict.extend(items);
            }
            // A state dict's attributes, which hold only the versions of its modules.
            b'b' => drop(self.pop(1)?),
            _ => bail!("its pickle has the opcode {opcode:#04x}, which no tensor needs"),
        }
        Ok(())
    }

    fn global(&mut self) -> Result<Value<'a>> {
        Ok(match (self.line()?, self.line()?) {
            ("collections", "OrderedDict") => Value::MakeDict,
            ("torch._utils", "_rebuild_tensor_v2") => Value::MakeTensor,
            ("torch", "FloatStorage") => Value::StorageType(Kind::Float),
            ("torch", "HalfStorage") => Value::StorageType(Kind::Half),
            ("torch", "BFloat16Storage") => Value::StorageType(Kind::BFloat16),
            ("torch", "LongStorage") => Value::StorageType(Kind::Int64),
            (module, name) => bail!("its pickle names `{module}.{name}`, and only plain tensors are read"),
        })
    }

    /// The device that a storage was saved from does not matter.
    fn storage(&mut self, entry: &mut dyn FnMut(&str) -> Result<Vec<u8>>) -> Result<Value<'a>> {
        let id = self.pop(1)?[0];
        let [_, &Value::StorageType(kind), &Value::Text(key), _, &Value::Integer(length)] = self.tuple(id)?[..] else {
            bail!(DAMAGED)
        };
        if !self.storages.contains_key(key) {
            let bytes = entry(&format!("data/{key}"))?;
            let whole = bytes.len() as i64 == length * kind.elt_size_in_bytes() as i64;
            ensure!(whole, "its storage {key} has {} bytes for {length} values of {kind:?}", bytes.len());
            self.storages.insert(key, Tensor::f_from_data_size(&bytes, &[length], kind)?);
        }
        Ok(Value::Tensor(self.storages[key].shallow_clone()))
    }

    fn call(&mut self) -> Result<Value<'a>> {
        let operands = self.pop(2)?;
        match (&self.values[operands[0]], &self.tuple(operands[1])?[..]) {
            (Value::MakeDict, []) => Ok(Value::Dict(Vec::new())),
            (
                Value::MakeTensor,
                [Value::Tensor(storage), Value::Integer(offset), Value::Tuple(shape), Value::Tuple(strides), ..],
            ) => {
                let view = storage.f_as_strided(self.integers(shape)?, self.integers(strides)?, *offset);
                // With a stride of zero, one stored value could stand for more than any memory holds.
                let view = view.ok().filter(|view| view.numel() <= storage.numel());
                Ok(Value::Tensor(view.context("a tensor lies outside its storage")?))
            }
            _ => bail!(DAMAGED),
        }
    }

    fn tuple(&self, index: usize) -> Result<Vec<&Value<'a>>> {
        let Value::Tuple(items) = &self.values[index] else { bail!(DAMAGED) };
        Ok(items.iter().map(|&item| &self.values[item]).collect())
    }

    fn integers(&self, items: &[usize]) -> Result<Vec<i64>> {
        let integer = |&item: &usize| if let Value::Integer(value) = self.values[item] { Some(value) } else { None };
        items.iter().map(integer).collect::<Option<_>>().context(DAMAGED)
    }

    fn top(&self) -> Result<usize> {
        self.stack.last().copied().context(DAMAGED)
    }

    fn pop(&mut self, count: usize) -> Result<Vec<usize>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context(DAMAGED)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<usize>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop(count.context(DAMAGED)?)
    }

    fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.program.split_off(..count).context(DAMAGED)
    }

    fn number(&mut self, width: usize) -> Result<u32> {
        Ok(self.bytes(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte)))
    }

    fn line(&mut self) -> Result<&'a str> {
        let length = self.program.iter().position(|&byte| byte == b'\n').context(DAMAGED)?;
        Ok(str::from_utf8(&self.bytes(length + 1)?[..length])?)
    }
}

const DAMAGED: &str = "its pickle is damaged";
