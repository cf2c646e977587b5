//! Hosts on one bridge, each a network namespace, and the faults between them.
//! Invariant: it is built only in a namespace that has no address, so no packet can leave it.

use std::fmt;
use std::process::Command;

use baton_tests::under;

const CLIENT_ADDRESS: &str = "10.0.0.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Etcd(usize),
    Gateway(usize),
    Worker(usize),
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Etcd(index) => write!(formatter, "etcd-{index}"),
            Self::Gateway(index) => write!(formatter, "gateway-{index}"),
            Self::Worker(index) => write!(formatter, "worker-{index}"),
        }
    }
}

/// Makes the bridge, on which this process is the client.
pub fn create() {
    let addresses = run(&mut words("ip -oneline address"));
    assert_eq!(addresses, "", "this is not a new network namespace");
    // `ip netns` keeps its names there.
    run(&mut words("mount --no-mtab -t tmpfs tmpfs /run"));
    for line in [
        "ip link set lo up",
        "ip link add name hub up type bridge",
        &format!("ip address add {CLIENT_ADDRESS}/24 dev hub"),
    ] {
        run(&mut words(line));
    }
}

impl Host {
    pub fn address(self) -> String {
        let number = match self {
            Self::Etcd(index) => 10 + index,
            Self::Gateway(index) => 20 + index,
            Self::Worker(index) => 100 + index,
        };
        format!("10.0.0.{number}")
    }

    pub fn plug_in(self) {
        run(&mut words(&format!("ip netns add {self}")));
        let cable =
            format!("ip link add name {self} master hub up type veth peer name eth0 netns {self}");
        run(&mut words(&cable));
        for line in [
            "ip link set lo up",
            "ip link set eth0 up",
            &format!("ip address add {}/24 dev eth0", self.address()),
            "nft add table ip faults",
            "nft add chain ip faults input { type filter hook input priority 0 ; }",
        ] {
            self.run(line);
        }
    }

    /// `command`, but on this host.
    pub fn command(self, command: &Command) -> Command {
        under(&["nsenter", &format!("--net=/run/netns/{self}")], command)
    }

    /// Drops all packets between this host and `others`, both ways and with no error.
    pub fn cut_off(self, others: &[Host]) {
        let drop_from = |hosts: &[Host]| {
            let addresses: Vec<_> = hosts.iter().map(|host| host.address()).collect();
            format!(
                "nft add rule ip faults input iifname eth0 ip saddr {{ {} }} drop",
                addresses.join(",")
            )
        };
        self.run(&drop_from(others));
        others.iter().for_each(|other| other.run(&drop_from(&[self])));
    }

    /// Drops a random share of the packets that arrive.
    pub fn lose_packets(self, percent: u32) {
        self.run(&format!(
            "nft add rule ip faults input numgen random mod 100 < {percent} counter drop"
        ));
    }

    /// How many [`Host::lose_packets`] has dropped.
    pub fn packets_lost(self) -> u64 {
        let rules = run(&mut self.command(&words("nft list chain ip faults input")));
        let mut words = rules.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).expect("the rule has a counter").parse().unwrap()
    }

    pub fn heal(self) {
        self.run("nft flush chain ip faults input");
    }

    fn run(self, line: &str) {
        run(&mut self.command(&words(line)));
    }
}

fn words(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn run(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
