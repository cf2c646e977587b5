//! A port that is known before its server starts.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// Keeps a loopback port from being given to anyone who asks for a free one, while a server that
/// sets `SO_REUSEADDR` can come and go on it. With no such server, it refuses connections.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}
