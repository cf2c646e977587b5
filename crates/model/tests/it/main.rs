//! Model folders as users have them, and a hub on the loopback interface.

mod config;
mod drafters;
mod experts;
mod folder;
mod fp8;
mod generation;
mod hub;
mod mock_hub;
mod weights;
