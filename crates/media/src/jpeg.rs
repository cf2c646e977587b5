//! Finds out whether a JPEG file is whole. The decoder would fill what is missing with grey.

const START_OF_SCAN: u8 = 0xda;
const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];

/// Whether the marker that ends the image follows its first scan. The segments before that are
/// skipped, since a thumbnail in one of them has an end too. Cameras may put anything after the end.
pub fn has_end(file: &[u8]) -> bool {
    let mut rest = file;
    loop {
        rest = match rest {
            [0xff, START_OF_SCAN, scans @ ..] => {
                return scans.array_windows().any(|pair| *pair == END_OF_IMAGE);
            }
            // The markers from D0 to D9 have no length.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                let length = usize::from(u16::from_be_bytes([*high, *low]));
                rest.get(2 + length..).unwrap_or_default()
            }
            [_, after @ ..] => after,
            [] => return false,
        };
    }
}
