//! The vision encoder: patches attend within their step of time, and merge into tokens at several depths.

use anyhow::Result;
use compute::{LayerNorm, Linear, Placement, Rotary, Rotation, Weights, gelu};
use tch::{Kind, Tensor};

use super::config::{Config, VisionConfig};
use super::tower::{Block, Mlp};
use super::tracks::Grid;

/// The published config leaves both out.
const ROPE_BASE: f64 = 1e4;
const POSITION_EMBEDDINGS: u32 = 48 * 48;
/// A video runs this many patches at a time, which bounds its memory.
const PATCHES_AT_ONCE: i64 = 16_384;

pub struct VisionTower {
    config: VisionConfig,
    /// Each `[3, 1, 1]`, for values up to 255.
    mean: Tensor,
    deviation: Tensor,
    embed: Linear,
    /// f32, `[side * side, width]`
    places: Tensor,
    rotary: Rotary,
    blocks: Vec<Block>,
    /// The last block's, then those of the deepstack.
    mergers: Vec<(LayerNorm, Mlp)>,
    placement: Placement,
}

impl VisionTower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (vision, placement) = (config.thinker_config.vision_config.clone(), weights.placement());
        let (width, patch, merged) =
            (vision.hidden_size, vision.patch_size, vision.hidden_size * vision.spatial_merge_size.pow(2));
        let block = |index| {
            let (layer, sizes) = (weights.at("blocks").at(index), [width, vision.intermediate_size, width]);
            Ok(Block {
                heads: vision.num_heads,
                attention_norm: LayerNorm::load(&layer.at("norm1"), width, 1e-6)?,
                qkv: Linear::load(&layer, &[("attn.qkv", 3 * width)], width, true)?,
                out: Linear::load(&layer, &[("attn.proj", width)], width, true)?,
                mlp_norm: LayerNorm::load(&layer.at("norm2"), width, 1e-6)?,
                mlp: Mlp::load(&layer.at("mlp"), ["linear_fc1", "linear_fc2"], sizes, |x| x.gelu("tanh"))?,
            })
        };
        let merger = |(weights, normed): (Weights, i64)| {
            let sizes = [merged, merged, config.thinker_config.text_config.hidden_size];
            Ok((
                LayerNorm::load(&weights.at("ln_q"), normed, 1e-6)?,
                Mlp::load(&weights.at("mlp"), ["0", "2"], sizes, gelu)?,
            ))
        };
        let deepstack =
            (0..vision.deepstack_visual_indexes.len()).map(|index| (weights.at("merger_list").at(index), merged));
        let channels = |values: &[f32; 3]| Tensor::from_slice(values).view([3, 1, 1]).to(placement.device) * 255;
        let embed = weights.matrix("patch_embed.proj.weight", &[width, 3, vision.temporal_patch_size, patch, patch])?;
        let places = [vision.num_position_embeddings.unwrap_or(POSITION_EMBEDDINGS).into(), width];
        Ok(Self {
            mean: channels(&config.preprocessor.image_mean),
            deviation: channels(&config.preprocessor.image_std),
            embed: Linear::new(&embed.flatten(1, -1), Some(weights.get("patch_embed.proj.bias", &[width])?)),
            places: weights.get_as("pos_embed.weight", &places, Kind::Float)?,
            rotary: Rotary::new(width / vision.num_heads / 2, ROPE_BASE, placement.device),
            blocks: (0..vision.depth).map(block).collect::<Result<_>>()?,
            mergers: [(weights.at("merger"), width)].into_iter().chain(deepstack).map(merger).collect::<Result<_>>()?,
            config: vision,
            placement,
        })
    }

    /// Takes u8 `[frames, height, width, 3]` on the host to `[tokens, levels, width]`.
    pub fn forward(&self, frames: &Tensor, grid: Grid) -> Tensor {
        let (merge, device) = (self.config.spatial_merge_size, self.placement.device);
        let sides = [grid.height * merge, grid.width * merge];
        // The patches of a token lie together.
        let in_token_order = |x: Tensor| {
            x.reshape([grid.height, merge, grid.width, merge, -1]).transpose(1, 2).reshape([sides[0] * sides[1], -1])
        };
        let side = self.places.size()[0].isqrt();
        let places =
            self.places.view([1, side, side, -1]).permute([0, 3, 1, 2]).upsample_bilinear2d(sides, true, None, None);
        let places = self.placement.activation(&in_token_order(places.permute([0, 2, 3, 1])));
        let coordinates = Tensor::cartesian_prod(&sides.map(|side| Tensor::arange(side, (Kind::Float, device))));
        let angles = (in_token_order(coordinates).unsqueeze(2) * &self.rotary.frequencies).flatten(1, 2);
        let encode = |frames: Tensor| self.encode(&self.patches(&frames, grid), &places, &angles);
        let at_once = (PATCHES_AT_ONCE / (sides[0] * sides[1])).max(1) * self.config.temporal_patch_size;
        Tensor::cat(&frames.split(at_once, 0).into_iter().map(encode).collect::<Vec<_>>(), 0)
    }

    /// A row for each patch. The last frame is repeated to fill its step.
    fn patches(&self, frames: &Tensor, Grid { height, width, .. }: Grid) -> Tensor {
        let VisionConfig { patch_size: patch, spatial_merge_size: merge, temporal_patch_size: depth, .. } = self.config;
        // As bytes on the host, the resize rounds as the reference's does.
        let size = [height * merge * patch, width * merge * patch];
        let resized = frames.permute([0, 3, 1, 2]).internal_upsample_bicubic2d_aa(size, false, None, None);
        let x = self.placement.activation(&((resized.to(self.placement.device) - &self.mean) / &self.deviation));
        let count = frames.size()[0];
        let order = Tensor::arange((count + depth - 1) / depth * depth, (Kind::Int64, x.device())).clamp_max(count - 1);
        let x = x.index_select(0, &order).reshape([-1, depth, 3, height, merge, patch, width, merge, patch]);
        x.permute([0, 3, 6, 4, 7, 2, 1, 5, 8]).reshape([-1, 3 * depth * patch * patch])
    }

    /// `places` and `angles` are those of one step.
    fn encode(&self, patches: &Tensor, places: &Tensor, angles: &Tensor) -> Tensor {
        let window = places.size()[0];
        let steps = patches.size()[0] / window;
        let (mut x, rotation) =
            (self.embed.forward_plus(patches, &places.repeat([steps, 1])), Rotation::new(&angles.repeat([steps, 1])));
        let tokens = steps * window / self.config.spatial_merge_size.pow(2);
        let merge = |(norm, mlp): &(LayerNorm, Mlp), x: &Tensor| mlp.forward(&norm.forward(x).view([tokens, -1]));
        let mut levels = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            x = block.forward(&x, window, Some(&rotation));
            if self.config.deepstack_visual_indexes.contains(&index) {
                levels.push(merge(&self.mergers[1 + levels.len()], &x));
            }
        }
        levels.insert(0, merge(&self.mergers[0], &x));
        Tensor::stack(&levels, 1)
    }
}
