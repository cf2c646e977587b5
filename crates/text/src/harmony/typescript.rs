//! Tools as the TypeScript namespace that gpt-oss was trained to read.
//!
//! The layout is that of OpenAI's `openai-harmony` package to the byte, so `anyOf` and `$ref` are
//! `any` here too.

use std::collections::HashSet;

use serde_json::Value;

/// The `# Tools` section of the developer message.
pub(super) fn tools_section(definitions: &[Value]) -> String {
    let mut code = Code("# Tools\n\n## functions\n\nnamespace functions {\n\n".into());
    for definition in definitions {
        code.function(&definition["function"]);
    }
    code.0 + "} // namespace functions"
}

struct Code(String);

impl Code {
    fn write<const N: usize>(&mut self, pieces: [&str; N]) {
        self.0.extend(pieces);
    }

    fn comment(&mut self, indent: &str, text: Option<&str>) {
        if let Some(text) = text {
            self.write([indent, "// ", text, "\n"]);
        }
    }

    fn function(&mut self, function: &Value) {
        for line in description(function).unwrap_or_default().lines() {
            self.comment("", Some(line));
        }
        self.write(["type ", function["name"].as_str().unwrap_or_default(), " = ("]);
        if !function["parameters"].is_null() {
            self.write(["_: "]);
            self.type_of(&function["parameters"], "");
        }
        self.write([") => any;\n\n"]);
    }

    fn type_of(&mut self, schema: &Value, indent: &str) {
        if let Some(variants) = schema["oneOf"].as_array() {
            for variant in variants {
                self.variant(
                    variant,
                    indent,
                    description(variant),
                    default(variant, Value::to_string),
                );
            }
            return;
        }
        let types = strings(&schema["type"]).map(|it| if it == "integer" { "number" } else { it });
        let union = types.collect::<Vec<_>>().join(" | ");
        match schema["type"].as_str() {
            Some("object") => self.object(schema, indent),
            Some("array") if schema.get("items").is_some() => {
                self.type_of(&schema["items"], indent);
                self.write(["[]"]);
            }
            Some("array") => self.write(["Array<any>"]),
            Some("string") if strings(&schema["enum"]).next().is_some() => {
                self.write(["\"", &Vec::from_iter(strings(&schema["enum"])).join("\" | \""), "\""]);
            }
            Some("integer") => self.write(["number"]),
            Some(name @ ("string" | "number" | "boolean")) => self.write([name]),
            _ if union.is_empty() => self.write(["any"]),
            _ => self.write([&union]),
        }
    }

    /// Also reads OpenAPI's `nullable`.
    fn nullable_type_of(&mut self, schema: &Value, indent: &str) {
        let start = self.0.len();
        self.type_of(schema, indent);
        if schema["nullable"] == true && !self.0[start..].contains("null") {
            self.write([" | null"]);
        }
    }

    fn object(&mut self, schema: &Value, indent: &str) {
        self.comment(indent, description(schema));
        self.write(["{\n"]);
        let required: HashSet<_> = strings(&schema["required"]).collect();
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let mark = if required.contains(key.as_str()) { ":" } else { "?:" };
            if let Some(title) = property["title"].as_str() {
                self.write([indent, "// ", title, "\n", indent, "//\n"]);
            }
            match property["oneOf"].as_array() {
                Some(variants) => self.union_property([key, mark], property, variants, indent),
                None => self.plain_property([key, mark], property, indent),
            }
        }
        self.write([indent, "}"]);
    }

    fn plain_property(&mut self, [key, mark]: [&str; 2], property: &Value, indent: &str) {
        self.comment(indent, description(property));
        self.examples(property, indent);
        self.write([indent, key, mark, " "]);
        self.nullable_type_of(property, &format!("{indent}    "));
        match default(property, bare) {
            Some(default) => self.write([", // ", &default, "\n"]),
            None => self.write([",\n"]),
        }
    }

    /// A description that the property shares with a variant is given once at most.
    fn union_property(
        &mut self,
        [key, mark]: [&str; 2],
        property: &Value,
        variants: &[Value],
        indent: &str,
    ) {
        let own = description(property);
        self.examples(property, indent);
        self.comment(indent, own.filter(|_| own != variants.first().and_then(description)));
        self.comment(indent, default(property, bare).as_deref());
        self.write([indent, key, mark]);
        for (index, variant) in variants.iter().enumerate() {
            let is_shown = |text: &&str| own.is_none_or(|own| index > 0 && own != *text);
            self.variant(
                variant,
                indent,
                description(variant).filter(is_shown),
                default(variant, bare),
            );
        }
        self.write(["\n", indent, ",\n"]);
    }

    fn variant(
        &mut self,
        schema: &Value,
        indent: &str,
        about: Option<&str>,
        default: Option<String>,
    ) {
        self.write(["\n", indent, " | "]);
        self.nullable_type_of(schema, &format!("{indent}   "));
        let notes: Vec<_> = about.into_iter().chain(default.as_deref()).collect();
        if !notes.is_empty() {
            self.write([" // ", &notes.join(" ")]);
        }
    }

    fn examples(&mut self, property: &Value, indent: &str) {
        if property["examples"].get(0).is_some() {
            self.comment(indent, Some("Examples:"));
        }
        for example in strings(&property["examples"]) {
            self.write([indent, "// - \"", example, "\"\n"]);
        }
    }
}

fn description(schema: &Value) -> Option<&str> {
    schema["description"].as_str()
}

/// The strings in a list.
fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The note on a schema's default. `member` prints a default that is a member of an enum.
fn default(schema: &Value, member: fn(&Value) -> String) -> Option<String> {
    let text = match schema.get("default")? {
        value if schema["enum"].get(0).is_some() => member(value),
        Value::String(text) => format!("\"{text}\""),
        value => value.to_string(),
    };
    Some(format!("default: {text}"))
}

/// JSON, but a string has no quotes.
fn bare(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
