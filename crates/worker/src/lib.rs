//! The engine behind gRPC.
