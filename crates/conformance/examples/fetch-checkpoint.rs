//! Prints the folder of the checkpoint that the checks use, downloading it if need be.

fn main() {
    println!("{}", baton_conformance::Fixture::smollm2().folder.display());
}
