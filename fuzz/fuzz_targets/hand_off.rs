#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    baton_properties::HAND_OFF.run(bytes);
});
