//! Model folders as users have them, and a hub on the loopback interface.

mod config;
mod experts;
mod folder;
mod generation;
mod hub;
mod mock_hub;
mod weights;
