//! Reads a voice's weights out of its ONNX graph, under their module names.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;
use tch::{Kind, Tensor};

const FLOAT: i32 = 1;

#[derive(Message)]
struct ModelProto {
    #[prost(message, tag = "7")]
    graph: Option<GraphProto>,
}

#[derive(Message)]
struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    node: Vec<NodeProto>,
    #[prost(message, repeated, tag = "5")]
    initializer: Vec<TensorProto>,
}

#[derive(Message)]
struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    input: Vec<String>,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    op_type: String,
}

#[derive(Message)]
struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes = "bytes", tag = "9")]
    raw_data: Bytes,
}

/// The f32 tensors whose name starts with one of `prefixes`.
pub fn decode(file: Bytes, prefixes: &[&str]) -> Result<BTreeMap<String, Tensor>> {
    let graph = ModelProto::decode(file).context("the file is damaged or incomplete, or is not ONNX")?.graph;
    let GraphProto { node, initializer } = graph.context("the file has no graph")?;
    // The exporter renamed the weights that it folded, and the nodes that use them tell which they are.
    let mut names = BTreeMap::new();
    for NodeProto { input, name, op_type } in &node {
        let module = name.trim_start_matches('/').rsplit_once('/').unwrap_or_default().0.replace('/', ".");
        match (op_type.as_str(), module.as_str(), &input[..]) {
            ("Conv" | "ConvTranspose", _, [_, weight, ..]) | ("Gather", "enc_p.emb", [weight, ..]) => {
                names.insert(weight, format!("{module}.weight"))
            }
            ("Exp", "dp.flows.0", [scale]) => names.insert(scale, format!("{module}.negated_logs")),
            _ => None,
        };
    }
    let mut tensors = BTreeMap::new();
    for TensorProto { dims, data_type, name, raw_data } in initializer {
        // The norms get the names that other checkpoints have.
        let name = names.remove(&name).unwrap_or(name).replace(".gamma", ".weight").replace(".beta", ".bias");
        if data_type == FLOAT && prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            let bytes = dims.iter().try_fold(4usize, |bytes, &size| bytes.checked_mul(size.try_into().ok()?));
            ensure!(bytes == Some(raw_data.len()), "the data of `{name}` does not fill its shape {dims:?}");
            tensors.insert(name, Tensor::f_from_data_size(&raw_data, &dims, Kind::Float)?);
        }
    }
    Ok(tensors)
}
