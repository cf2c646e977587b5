//! Fingerprints and bits that servers in the field have, and that streams and sessions rely on.

use baton_conformance::{Fixture, Limits, engine, greedy};
use baton_core::Request;

use crate::Cpu;

const PROMPT_TOKENS: usize = 100;

/// A model, the start of its fingerprint, and a checksum of a prompt's log-probabilities, as
/// version 0.1.0 gives them. The checksums may change only with `ARITHMETIC_VERSION`.
const RELEASED: [(&str, &str, u32); 18] = [
    ("llama", "f3b9483172d7c7d9", 0x9ec4_cca3),
    ("llama3", "2f83630d89714743", 0x6bfd_45fe),
    ("llama-linear", "4cd6790372caed75", 0x6139_cd75),
    ("llama-yarn", "db39295a38079763", 0x5a80_f651),
    ("mistral", "54c5c453ef2c9bb0", 0xc94f_0a58),
    ("mixtral", "5c8b175aec8064a5", 0x03cb_6afb),
    ("qwen2", "c98bf023fe17e36e", 0xffad_dcb7),
    ("qwen3", "ec799b36fe80caa4", 0xae09_e381),
    ("qwen3-moe", "912649ae5d301d4f", 0x530c_fe88),
    ("granite", "8c6fe0fcfe5e078e", 0xf873_052e),
    ("granite-moe", "e3e1595330789489", 0xbe22_955a),
    ("mimo", "17038368d1c87715", 0x296e_b84d),
    ("ragged", "22ba5c0f0681eb0b", 0x9a3e_d552),
    ("fp8-tensor", "e59d477648a9f0ae", 0x285e_da18),
    ("fp8-block-moe", "91eec4dcf9f14e04", 0x5a4f_36b7),
    ("compressed-tensor", "84965569cae3ea87", 0xa69c_90fd),
    ("compressed-channel", "2afe99034ae90141", 0xa4fb_ebf7),
    ("compressed-block", "a9ffd81ba360ddaa", 0x6589_a4c3),
];

#[test]
fn released_families_keep_their_fingerprints_and_their_bits() {
    for (name, fingerprint, checksum) in RELEASED {
        let fixture = Fixture::tiny(name);
        let hex = fixture.model.fingerprint().map(|byte| format!("{byte:02x}")).concat();
        assert!(hex.starts_with(fingerprint), "{name} has the fingerprint {hex}");

        let mut engine = engine(&Cpu::default(), &fixture.model, Limits::new(1, 128, 128));
        assert_eq!(engine.info().executor.numerics, "cpu-f32-kv-f32-v1");
        let prompt = greedy(&fixture.text()[..PROMPT_TOKENS], 0);
        let scored = engine.complete(vec![Request { prompt_logprobs: true, ..prompt }]).unwrap();
        let bits = scored[0].prompt_logprobs.iter().map(|logprobs| logprobs.chosen.to_bits());
        let got = bits.fold(0u32, |sum, bits| sum.wrapping_mul(31).wrapping_add(bits));
        assert_eq!(got, checksum, "{name}");
    }
}
