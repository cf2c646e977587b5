//! Routed experts as vLLM sends them: a file in NumPy's `.npy` format, in base64.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use baton_gateway::RoutedExperts;

/// The magic string, and version 1.0.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// The data starts at a multiple of this.
const ALIGNMENT: usize = 64;

pub(super) fn encode(experts: &RoutedExperts) -> String {
    let (positions, shape) = (experts.positions(), experts.shape);
    let dtype = if shape.id_bytes() == 1 { "|u1" } else { "<u2" };
    let header = format!(
        "{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({positions}, {}, {}), }}",
        shape.layers, shape.top_k
    );
    let before = MAGIC.len() + size_of::<u16>();
    let len = (before + header.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let header = format!("{header:0$}\n", len - 1);
    STANDARD.encode([MAGIC, &(len as u16).to_le_bytes(), header.as_bytes(), &experts.ids].concat())
}

#[cfg(test)]
mod tests {
    use baton_core::RoutingShape;

    use super::*;

    /// The text is that of `numpy.save` for `numpy.array([[[256, 1]]], "uint16")`.
    #[test]
    fn wide_ids_are_saved_as_numpy_saves_them() {
        let shape = RoutingShape { layers: 1, top_k: 2, experts: 257 };
        let got = encode(&RoutedExperts { shape, start: 0, ids: vec![0, 1, 1, 0] });
        let want = "k05VTVBZAQB2AHsnZGVzY3InOiAnPHUyJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzog\
                    KDEsIDEsIDIpLCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg\
                    ICAgICAgIAoAAQEA";
        assert_eq!(got, want);
    }
}
