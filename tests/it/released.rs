//! Every route that was released is still served.

use baton_tests::models::tiny;
use baton_tests::{Cluster, Server};
use tonic::client::Grpc;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

/// Lines of a method, a path and the commands that serve it. The last ones drain the workers.
const ROUTES: &str = include_str!("../released/routes.txt");

/// An empty request may be refused, but not for its path or its method.
async fn serves(server: &Server, method: &str, path: &'static str) -> bool {
    let request = match method {
        "GET" => server.http.get(path),
        "POST" => server.http.post(path),
        "GRPC" => {
            let mut client = Grpc::new(server.grpc.channel.clone());
            client.ready().await.unwrap();
            let codec = ProstCodec::<(), ()>::default();
            let call = client.server_streaming(Request::new(()), path.parse().unwrap(), codec);
            return !call.await.is_err_and(|status| status.code() == Code::Unimplemented);
        }
        _ => panic!("{method} is no method"),
    };
    !matches!(request.send().await.unwrap().status().as_u16(), 404 | 405)
}

#[tokio::test]
async fn no_released_route_has_gone() {
    let (cluster, flags) = (Cluster::start().await, "--served-model-name org/tiny");
    let (serve, worker, gateway) = tokio::join!(
        Server::serve(tiny(), flags),
        cluster.worker(tiny(), flags),
        cluster.gateway(1, "")
    );
    for (method, path) in [("GET", "/v0"), ("GET", "/tokenize"), ("GRPC", "/baton.v1.Debug/None")] {
        assert!(!serves(&serve, method, path).await, "{method} {path} passes for a route");
    }
    for line in ROUTES.lines() {
        let words: Vec<_> = line.split(' ').collect();
        for command in &words[2..] {
            let server = match *command {
                "serve" => &serve,
                "gateway" => &gateway,
                "worker" => &worker,
                _ => panic!("{command} is no command"),
            };
            assert!(serves(server, words[0], words[1]).await, "{command} has lost: {line}");
        }
    }
}
