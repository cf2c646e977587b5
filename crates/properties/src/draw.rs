//! The parts that cases are made of.

use arbitrary::{Result, Unstructured};
use serde_json::Value;

pub fn list<'a, T>(
    input: &mut Unstructured<'a>,
    most: usize,
    mut one: impl FnMut(&mut Unstructured<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    (0..input.int_in_range(0..=most)?).map(|_| one(input)).collect()
}

pub fn bytes(input: &mut Unstructured<'_>, most: usize) -> Result<Vec<u8>> {
    list(input, most, Unstructured::arbitrary)
}

/// Mostly `words`, since random characters would seldom spell anything that a parser looks for.
pub fn text(input: &mut Unstructured<'_>, most: usize, words: &[&str]) -> Result<String> {
    let pieces = list(input, most, |input| {
        Ok(match input.int_in_range(0..=15)? {
            0 => input.arbitrary::<char>()?.to_string(),
            1 => char::from(input.arbitrary::<u8>()?).to_string(),
            _ => input.choose(words)?.to_string(),
        })
    });
    Ok(pieces?.concat())
}

pub fn json(input: &mut Unstructured<'_>, depth: usize, words: &[&str]) -> Result<Value> {
    Ok(match input.int_in_range(0..=if depth == 0 { 3 } else { 5 })? {
        0 => Value::Null,
        1 => input.arbitrary::<bool>()?.into(),
        2 => input.arbitrary::<i8>()?.into(),
        3 => text(input, 3, words)?.into(),
        4 => list(input, 3, |input| json(input, depth - 1, words))?.into(),
        _ => object(input, depth - 1, words)?,
    })
}

pub fn object(input: &mut Unstructured<'_>, depth: usize, words: &[&str]) -> Result<Value> {
    let entries =
        list(input, 3, |input| Ok((input.choose(words)?.to_string(), json(input, depth, words)?)));
    Ok(entries?.into_iter().collect())
}

/// A number that is often at an edge of its range.
pub fn edgy(input: &mut Unstructured<'_>) -> Result<u64> {
    let any = input.arbitrary()?;
    input.choose(&[0, 1, 2, 32, u32::MAX.into(), u64::MAX, any]).copied()
}

/// Overwrites, adds or removes a few bytes, or cuts the end off.
pub fn damage(input: &mut Unstructured<'_>, bytes: &mut Vec<u8>) -> Result<()> {
    for _ in 0..input.int_in_range(1..=3)? {
        let at = input.int_in_range(0..=bytes.len())?;
        if input.ratio(1, 8)? {
            bytes.truncate(at);
        } else {
            let end = bytes.len().min(at + input.int_in_range(0..=2)?);
            bytes.splice(at..end, self::bytes(input, 2)?);
        }
    }
    Ok(())
}
