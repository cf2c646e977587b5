use baton_text::{STOP_STRING_BYTES_MAX, STOP_STRINGS_MAX, StopError, StopStrings};
use proptest::collection::vec;
use proptest::prelude::*;

/// What each piece releases up to the stop, or else with a last entry for the end of the answer.
fn run(stops: &[String], include_stop: bool, pieces: &[String]) -> (Vec<String>, Option<String>) {
    let mut stops = StopStrings::new(stops, include_stop).unwrap();
    let mut released = Vec::new();
    for piece in pieces {
        if let Some(stop) = stops.push(piece, released.push_mut(String::new())) {
            return (released, Some(stop.to_owned()));
        }
    }
    stops.finish(released.push_mut(String::new()));
    (released, None)
}

#[track_caller]
fn check(stops: &[&str], pieces: &[&str], want: &[&str], want_stop: Option<&str>) {
    let owned = |texts: &[&str]| texts.iter().map(|&text| text.to_owned()).collect::<Vec<_>>();
    let (released, stop) = run(&owned(stops), false, &owned(pieces));
    assert_eq!((released, stop.as_deref()), (owned(want), want_stop));
}

#[test]
fn text_is_held_only_while_it_may_become_a_stop_string() {
    let count = [" ", "6", ",", " ", "7", ",", " ", "8", ","];
    check(&["7, 8"], &count, &[" ", "6", ",", " ", "", "", "", ""], Some("7, 8"));
    check(&["abc"], &["a", "b", "d"], &["", "", "abd", ""], None); // a false start
    check(&["aab"], &["a", "a", "a", "b"], &["", "", "a", ""], Some("aab")); // overlaps itself
    check(&["abc"], &["xab"], &["x", "ab"], None); // the answer ends first
    check(&["b"], &["abc"], &["a"], Some("b")); // inside one token
    check(&["abcd", "bc"], &["abcd"], &["a"], Some("bc")); // the first to be complete
    check(&["🦀!"], &["é🦀", "?"], &["é", "🦀?", ""], None);
}

#[test]
fn useless_or_excessive_stop_strings_are_refused() {
    let refusal = |stops: &[String]| StopStrings::new(stops, false).err();
    let longest = "x".repeat(STOP_STRING_BYTES_MAX);
    assert_eq!(refusal(&vec![longest.clone(); STOP_STRINGS_MAX]), None);
    assert_eq!(refusal(&[String::new()]), Some(StopError::Empty));
    assert_eq!(refusal(&[longest + "x"]), Some(StopError::TooLong(1025)));
    assert_eq!(refusal(&vec!["x".into(); STOP_STRINGS_MAX + 1]), Some(StopError::TooMany(65)));
}

proptest! {
    #[test]
    fn the_text_ends_at_the_first_stop_string_however_it_is_split(
        stops in vec("[ab🦀]{1,4}", 0..4),
        pieces in vec("[ab🦀]{0,3}", 0..12),
        include_stop: bool,
    ) {
        let text = pieces.concat();
        let first = (0..=text.len()).filter_map(|end| text.get(..end)).find_map(|head| {
            let ending = stops.iter().filter(|stop| head.ends_with(*stop));
            Some((head, ending.max_by_key(|stop| stop.len())?))
        });
        let want = match first {
            Some((head, stop)) if !include_stop => &head[..head.len() - stop.len()],
            Some((head, _)) => head,
            None => &text,
        };
        let (released, stop) = run(&stops, include_stop, &pieces);
        prop_assert_eq!(released.concat(), want);
        prop_assert_eq!(stop.as_ref(), first.map(|(_, stop)| stop));
    }
}
