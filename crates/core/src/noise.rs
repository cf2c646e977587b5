//! Counter-based noise, which makes a sampled token a pure function of seed and position.

use crate::TokenId;

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The SplitMix64 output function.
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The noise for choosing the token at one position of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Noise(u64);

impl Noise {
    /// `position` is the index, prompt included, that the chosen token will have.
    pub fn new(seed: u64, position: u32) -> Self {
        Self(mix(mix(seed).wrapping_add(GOLDEN_GAMMA.wrapping_mul(u64::from(position) + 1))))
    }

    /// A standard Gumbel variate, between -2.9 and 22.9.
    ///
    /// Winners come from the upper tail, so the uniform variate is drawn as its distance from 1,
    /// where a float is densest. With 24 bits a large vocabulary would lose its rare tokens.
    pub fn gumbel(self, token: TokenId) -> f32 {
        let bits = mix(self.0.wrapping_add(GOLDEN_GAMMA.wrapping_mul(u64::from(token) + 1))) >> 32;
        let distance = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON / 2.0);
        -(-(-distance).ln_1p()).ln()
    }
}
