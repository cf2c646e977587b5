//! The wire contracts and their conversions.
