//! The gRPC and HTTP fronts of the gateway.
