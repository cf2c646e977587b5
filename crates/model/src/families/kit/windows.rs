//! Which layers attend through a sliding window.

use crate::{Result, config::Config, rope::RopeConfig};

/// For each layer, the size of its window if it has one.
pub(crate) struct Windows(Vec<Option<u32>>);

impl Windows {
    /// For a family that has no window. A config that asks for one probably has the wrong type.
    pub fn none(config: &Config, rope: &RopeConfig) -> Result<Self> {
        if config.size("sliding_window")?.is_some_and(|size| size < rope.max_positions) {
            let what = format!("`sliding_window` in a {} model", config.model_type);
            return Err(config.unsupported(what, "remove it, or correct `model_type`"));
        }
        Self::listed(config, None, |_| false)
    }

    /// A window of `size` in every layer, which `layer_types` may not contradict.
    pub fn everywhere(config: &Config, size: Option<usize>) -> Result<Self> {
        let windows = Self::listed(config, size, |_| true)?;
        if size.is_some() && windows.0.contains(&None) {
            let what = format!("a window in only some layers of a {} model", config.model_type);
            return Err(config.unsupported(what, "remove `layer_types` or `sliding_window`"));
        }
        Ok(windows)
    }

    /// A window of `size` in the layers that `layer_types` names, or else where `slides` is true.
    pub fn listed(
        config: &Config,
        size: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let (count, size) = (config.num_layers, size.map(|size| size as u32));
        let Some(types) = layer_types(config)? else {
            return Ok(Self((0..count).map(|layer| size.filter(|_| slides(layer))).collect()));
        };
        let window = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" if size.is_some() => Ok(size),
            "sliding_attention" => Err(config
                .invalid("`layer_types` has sliding_attention but no `sliding_window` is in use")),
            other => Err(config.unsupported(
                format!("{other:?} in `layer_types`"),
                "only full_attention and sliding_attention are",
            )),
        };
        types.iter().map(window).collect::<Result<_>>().map(Self)
    }

    /// A window in all layers but each `period`th, unless `layer_types` says otherwise.
    pub fn periodic(config: &Config, period: usize) -> Result<Self> {
        let size = config.size("sliding_window")?;
        Self::listed(config, size, |layer| !(layer + 1).is_multiple_of(period))
    }

    pub fn with_last_layer_full(mut self) -> Self {
        self.0.pop();
        self.0.push(None);
        self
    }

    /// Whether the config counts the layer as a sliding one.
    pub fn slides(&self, layer: usize) -> bool {
        self.0[layer].is_some()
    }

    /// The layer's window, unless it spans the whole context and so hides nothing.
    pub fn of(&self, layer: usize, rope: &RopeConfig) -> Option<u32> {
        self.0[layer].filter(|&size| (size as usize) < rope.max_positions)
    }
}

/// The kind of each layer, if the config lists them.
pub(crate) fn layer_types(config: &Config) -> Result<Option<Vec<String>>> {
    let (types, count) = (config.get::<Vec<String>>("layer_types")?, config.num_layers);
    match types.as_ref().map(Vec::len) {
        Some(listed) if listed != count => {
            Err(config.invalid(format!("`layer_types` lists {listed} of {count} layers")))
        }
        _ => Ok(types),
    }
}
