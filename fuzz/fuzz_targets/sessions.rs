#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    baton_properties::SESSIONS.run(bytes);
});
