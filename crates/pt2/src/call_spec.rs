//! Names a package's tensors by their places in the arguments and the result of `forward`.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

/// The path of each tensor, in the order in which the package takes or returns them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSpec {
    /// Such as `ARGS[0]` and `KWARGS[mask]`.
    pub inputs: Vec<String>,
    /// Such as `RESULT` or `RESULT[logits][0]`.
    pub outputs: Vec<String>,
}

/// One of torch's pytrees, as it serializes them.
#[derive(Deserialize)]
struct Tree {
    /// A leaf has none.
    #[serde(rename = "type")]
    kind: Option<String>,
    /// A mapping's keys, as JSON within a string.
    context: Value,
    #[serde(rename = "children_spec")]
    children: Vec<Tree>,
}

impl CallSpec {
    pub(crate) fn parse(inputs: &str, outputs: &str) -> Result<Self> {
        let tree = |json| serde_json::from_str(json).map(|(_version, tree): (u32, Tree)| tree);
        let (call, result) = (tree(inputs)?, tree(outputs)?);
        let [args, kwargs] = &call.children[..] else { bail!("its call spec is not known") };
        let inputs = [args.paths("ARGS"), kwargs.paths("KWARGS")].concat();
        Ok(Self { inputs, outputs: result.paths("RESULT") })
    }
}

impl Tree {
    fn paths(&self, root: &str) -> Vec<String> {
        if self.kind.is_none() {
            return vec![root.to_owned()];
        }
        let keys = self.context.as_str().and_then(|json| serde_json::from_str(json).ok());
        let keys: Vec<Value> = keys.unwrap_or_default();
        let path = |index: usize| match keys.get(index) {
            Some(Value::String(key)) => format!("{root}[{key}]"),
            Some(Value::Number(key)) => format!("{root}[{key}]"),
            _ => format!("{root}[{index}]"),
        };
        let children = self.children.iter().enumerate();
        children.flat_map(|(index, child)| child.paths(&path(index))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_tensors_are_named_by_their_paths() {
        let leaf = json!({"type": null, "context": null, "children_spec": []});
        let node = |kind: &str, context: &str, children: &[&Value]| json!({"type": kind, "context": context, "children_spec": children});
        let tuple = |children: &[&Value]| node("builtins.tuple", "null", children);
        let dict = node("builtins.dict", r#"["z", 7]"#, &[&leaf, &tuple(&[&leaf])]);
        let call = json!([1, tuple(&[&tuple(&[&leaf, &dict]), &dict])]);
        let spec = CallSpec::parse(&call.to_string(), &json!([1, leaf]).to_string()).unwrap();
        let inputs = ["ARGS[0]", "ARGS[1][z]", "ARGS[1][7][0]", "KWARGS[z]", "KWARGS[7][0]"];
        assert_eq!(spec.inputs, inputs);
        assert_eq!(spec.outputs, ["RESULT"]);
    }
}
