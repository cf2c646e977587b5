//! The twins of `Args` in the forward pass's small kernels.

use crate::driver::Address;

#[repr(C)]
pub struct EmbedArgs {
    pub step: Address,
    pub page_tables: Address,
    pub table: Address,
    pub inv_freq: Address,
    pub residual: Address,
    pub places: Address,
    pub turns: Address,
    pub table_pages: u32,
    pub magnitude: f32,
    pub scale: f32,
}

#[repr(C)]
pub struct AddNormArgs {
    pub residual: Address,
    pub delta: Address,
    pub bias: Address,
    pub weight: Address,
    pub out: Address,
    pub step: Address,
    pub epsilon: f32,
    pub delta_scale: f32,
    pub quantize: u32,
}

#[repr(C)]
pub struct RopeAppendArgs {
    pub qkv: Address,
    pub bias: Address,
    pub query_norm: Address,
    pub key_norm: Address,
    pub places: Address,
    pub turns: Address,
    pub queries: Address,
    pub pool: Address,
    pub tokens: u32,
    pub epsilon: f32,
}
