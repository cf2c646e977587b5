use std::fs;

use baton_media::{FILE_BYTES_MAX, ImageError, Size, decode, inspect};

const SIZE: Size = Size { width: 64, height: 32 };
const COLOURS: [[u8; 3]; 4] = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [0; 3]];
const GREYS: [[u8; 3]; 4] = [[0; 3], [85; 3], [170; 3], [255; 3]];

/// One of those that `make_files.py` writes.
fn file(name: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/files/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// `want` has the colour in the middle of each quarter.
#[track_caller]
fn check(names: &str, want: [[u8; 3]; 4]) {
    for name in names.split(' ') {
        let rgb = decode(&file(name)).unwrap();
        assert_eq!(
            (inspect(&file(name)), rgb.size, rgb.bytes.len()),
            (Ok(SIZE), SIZE, 64 * 32 * 3)
        );
        let middles = [(16, 8), (48, 8), (16, 24), (48, 24)];
        let got = middles.map(|(x, y)| &rgb.bytes[(y * 64 + x) * 3..][..3]).concat();
        let is_near = got.iter().zip(want.as_flattened()).all(|(a, b)| a.abs_diff(*b) <= 3);
        assert!(is_near, "{name}: {got:?}");
    }
}

#[test]
fn ordinary_files_look_as_in_a_viewer() {
    check("plain.png plain.jpg plain.webp plain.gif lossless.webp progressive.jpg", COLOURS);
    check("cmyk.jpg palette.png animated.gif animated.webp animated.png", COLOURS);
    check("turned.jpg turned.png turned.webp", COLOURS);
    check("clear.png clear.webp clear.gif", [[255, 0, 0], [255; 3], [0, 0, 255], [0; 3]]);
    check("grey.png grey.jpg grey-16.png grey-alpha.png", GREYS);
}

#[test]
fn what_follows_the_end_of_a_jpeg_is_ignored() {
    let plain = file("plain.jpg");
    let with_video = [&plain[..], b"ftypmp42\xff\xda\0\0"].concat();
    assert_eq!(decode(&with_video).unwrap(), decode(&plain).unwrap());
}

#[test]
fn a_file_that_is_cut_off_is_refused() {
    for name in ["plain.png", "plain.jpg", "progressive.jpg", "plain.gif", "plain.webp"] {
        let file = file(name);
        for kept in [20, file.len() / 2, file.len() * 3 / 4] {
            let outcome = decode(&file[..kept]).map(|rgb| rgb.size);
            assert!(
                matches!(outcome, Err(ImageError::Corrupt(_))),
                "{name} at {kept}: {outcome:?}"
            );
        }
    }
}

#[test]
fn a_damaged_file_gives_an_error_or_the_size_of_its_header() {
    for name in ["plain.png", "turned.jpg", "plain.gif", "plain.webp", "clear.webp"] {
        let whole = file(name);
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 0x11;
            // Huge ones would only make the test slow.
            let Some(size) = inspect(&damaged).ok().filter(|it| it.pixels() < 10_000) else {
                continue;
            };
            if let Ok(rgb) = decode(&damaged) {
                assert_eq!(rgb.bytes.len() as u64, size.pixels() * 3, "{name} at {at}");
            }
        }
    }
}

#[test]
fn limits_are_checked_on_the_header() {
    let mut huge = file("plain.gif");
    huge[6..10].copy_from_slice(&[8001_u16.to_le_bytes(), 8000_u16.to_le_bytes()].concat());
    let mut long = file("plain.png");
    long.resize(FILE_BYTES_MAX + 1, 0);
    for (file, want) in [
        (huge, ImageError::TooManyPixels(Size { width: 8001, height: 8000 })),
        (long, ImageError::TooManyBytes(FILE_BYTES_MAX + 1)),
        (b"<svg/>".to_vec(), ImageError::UnknownFormat),
        (b"BM, as a bitmap begins".to_vec(), ImageError::UnknownFormat),
        (Vec::new(), ImageError::UnknownFormat),
    ] {
        assert_eq!((inspect(&file), decode(&file)), (Err(want.clone()), Err(want)));
    }
}
