//! Embeddings and scores, on the whole executors.

use baton_conformance::{PoolingFixture, check_pooling_invariance, check_pooling_reference};
use baton_engine::{Executor, ExecutorConfig};
use baton_model::AnyModel;

use super::executor::{deterministic, portable};
use crate::{CudaEncoderExecutor, CudaExecutor, CudaOptions};

fn backend(options: CudaOptions) -> impl Fn(&AnyModel, &ExecutorConfig) -> Box<dyn Executor> {
    move |model, config| match model {
        AnyModel::Encoder(x) => Box::new(CudaEncoderExecutor::new(x, config, &options).unwrap()),
        AnyModel::Decoder(x) => Box::new(CudaExecutor::new(x, config, &options).unwrap()),
    }
}

fn check_accuracy(fixture: &PoolingFixture) {
    for (name, options) in [("deterministic", deterministic().0), ("portable", portable().0)] {
        let [error, bf16] = check_pooling_reference(&backend(options), fixture);
        println!("{} {name}: {error:.5?}; transformers: {bf16:.5?}", fixture.name);
    }
}

/// The portable matmuls' bits follow from their largest size, so they are not compared across limits.
fn check_invariance(fixture: &PoolingFixture) {
    let in_order = CudaOptions { dependent_launch: false, ..deterministic().0 };
    check_pooling_invariance(&backend(deterministic().0), &[&backend(in_order)], fixture);
    check_pooling_invariance(&backend(portable().0), &[], fixture);
}

#[test]
fn tiny_pooling_agrees_with_transformers() {
    PoolingFixture::all_tiny().for_each(|fixture| check_accuracy(&fixture));
}

#[test]
fn tiny_pooling_is_invariant() {
    PoolingFixture::all_tiny().for_each(|fixture| check_invariance(&fixture));
}

#[test]
fn tiny_decoders_pool_alike_in_shards() {
    let sharded = |model: &AnyModel, config: &ExecutorConfig| -> Box<dyn Executor> {
        let AnyModel::Decoder(model) = model else { unreachable!("an encoder has no shards") };
        Box::new(CudaExecutor::sharded(model, None, config, &deterministic().0, &[0, 0]).unwrap())
    };
    for fixture in PoolingFixture::all_tiny().filter(|x| matches!(x.model, AnyModel::Decoder(_))) {
        check_pooling_invariance(&backend(deterministic().0), &[&sharded], &fixture);
    }
}

#[test]
fn bert_large_agrees_with_transformers_in_any_batch() {
    let fixture = PoolingFixture::shape("bert-large");
    check_accuracy(&fixture);
    check_invariance(&fixture);
}
