use std::fs;

use baton_pt2::{Device, DeviceKind};

use super::*;

const BASE: &str = r#"
    platform: "torch_aoti" max_batch_size: 8  # A comment.
    input [ { name: "x__0" data_type: TYPE_FP32 dims: [ -1, 4 ] } ]
    output [ { name: "y__0" data_type: TYPE_FP32 dims: [ 1 ] reshape { shape: [] } } ]
"#;

fn load(more: &str, folder: &Path) -> Result<(ModelConfig, Settings)> {
    let mut config = parse(&format!("{BASE}{more}"))?;
    complete(&mut config, "model")?;
    let settings = Settings::new(&config, folder)?;
    Ok((config, settings))
}

#[track_caller]
fn check_refused(more: &str, cause: &str) {
    let error = format!("{:#}", load(more, Path::new("")).unwrap_err());
    assert!(error.contains(cause), "{error}");
}

fn state(rest: &str) -> String {
    let names = r#"input_name: "s__1" output_name: "s__1""#;
    format!("sequence_batching {{ state {{ {names} data_type: TYPE_UINT8 {rest} }} }}")
}

#[test]
fn a_file_from_windows_reads_the_same() {
    assert_eq!(
        parse(&format!("\u{feff}{}", BASE.replace('\n', "\r\n"))).unwrap(),
        parse(BASE).unwrap()
    );
}

#[test]
fn a_list_needs_no_colon_and_brackets_in_names_and_comments_stay() {
    let text = "input # It's ARGS [0].\n [ { name: \"ARGS[0]\" }, { name: 'a\\'b[0]' } ] output[]";
    let names = Vec::from_iter(parse(text).unwrap().input.into_iter().map(|it| it.name));
    assert_eq!(names, ["ARGS[0]", "a'b[0]"]);
}

#[test]
fn what_cannot_be_obeyed_is_refused_by_name() {
    let input = |rest| format!("input {{ name: 'z' {rest} }}");
    let control = |rest| {
        format!("sequence_batching {{ control_input {{ name: 'c' control {{ {rest} }} }} }}")
    };
    check_refused("max_batch: 3", "line 5: field 'max_batch' not found");
    check_refused("\n// C\nname: 'model'\n", "line 6: ");
    check_refused("name: 'other'", "must be that of its folder");
    check_refused(
        "batch_input {} model_operations {}",
        "not support batch_input, model_operations",
    );
    check_refused(
        "parameters { key: 'MODEL_INIT_LIBRARY' value {} }",
        "support MODEL_INIT_LIBRARY",
    );
    check_refused("instance_group { kind: KIND_MODEL }", "support KIND_MODEL");
    check_refused("dynamic_batching { preserve_ordering: true }", "support preserve_ordering");
    check_refused("dynamic_batching { preferred_batch_size: 9 }", "preferred_batch_size");
    check_refused("dynamic_batching {} sequence_batching {}", "both");
    check_refused(&input("data_type: TYPE_FP32 optional: true"), "support optional");
    check_refused(&input("data_type: TYPE_STRING"), "z has TYPE_STRING");
    check_refused(&input("dims: 1"), "z has no data_type");
    check_refused(&input("data_type: TYPE_FP32 dims: 0"), "positive or -1");
    check_refused(&input("data_type: TYPE_FP32 dims: 4 reshape { shape: 5 }"), "reshape of z");
    check_refused("input { name: 'x__0' data_type: TYPE_BOOL }", "input x__0 twice");
    check_refused(&control("fp32_false_true: 1"), "c needs two values");
    check_refused(&control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING"), "an integer");
    check_refused(
        &state("dims: 2 initial_state { data_type: TYPE_UINT8 dims: 3 }"),
        "dims that fit",
    );
    check_refused(&state("dims: [ 65536, 65536 ]"), "more than 1 GiB");
}

#[test]
fn shapes_are_converted_between_client_and_package() {
    let more =
        "input { name: 'z' data_type: TYPE_INT8 dims: [ 6, -1 ] reshape { shape: [ 2, 3, -1 ] } }";
    let (_, Settings { inputs, outputs, .. }) = load(more, Path::new("")).unwrap();
    assert_eq!(inputs[1].to_package(&[5, 6, 7]), Some(vec![5, 2, 3, 7]));
    assert_eq!(inputs[1].to_package(&[5, 7, 6]), None);
    assert_eq!(inputs[1].to_package(&[5, 6]), None);
    assert_eq!(outputs[0].to_client(&[5]), Some(vec![5, 1]));
}

#[test]
fn a_state_starts_from_its_file_or_from_zeros() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("initial_state")).unwrap();
    fs::write(folder.path().join("initial_state/three"), [7, 8, 9]).unwrap();
    let initial = |rest: &str| {
        let tensor = load(&state(rest), folder.path())?.1.states.remove(0).initial;
        anyhow::Ok((tensor.shape, tensor.data.to_vec()))
    };
    let file = |size| {
        format!(
            "dims: -1 initial_state {{ data_type: TYPE_UINT8 dims: {size} data_file: 'three' }}"
        )
    };
    assert_eq!(initial("dims: [ -1, 2 ]").unwrap(), (vec![1, 1, 2], vec![0, 0]));
    assert_eq!(initial(&file(3)).unwrap(), (vec![1, 3], vec![7, 8, 9]));
    assert!(
        initial(&file(4)).unwrap_err().to_string().contains("has 3 bytes, and its dims need 4")
    );
}

#[test]
fn instances_go_where_their_groups_say() {
    use Device::{Cpu, Cuda};
    let devices = |groups: &str, kind| {
        let (mut config, _) = load(&format!("instance_group [ {groups} ]"), Path::new("")).unwrap();
        place(&mut config, kind, || Ok(2)).map_err(|error| error.to_string())
    };
    assert_eq!(devices("", DeviceKind::Cpu).unwrap(), [Cpu]);
    assert_eq!(devices("{ kind: KIND_CPU count: 2 }", DeviceKind::Cpu).unwrap(), [Cpu, Cpu]);
    assert_eq!(devices("", DeviceKind::Cuda).unwrap(), [Cuda(0), Cuda(1)]);
    let groups = "{ count: 2 gpus: 1 }, { kind: KIND_GPU gpus: 0 }";
    assert_eq!(devices(groups, DeviceKind::Cuda).unwrap(), [Cuda(1), Cuda(1), Cuda(0)]);
    let error = devices("{ kind: KIND_CPU }", DeviceKind::Cuda).unwrap_err();
    assert_eq!(error, "it was compiled for CUDA, and its instance_group has KIND_CPU");
}
