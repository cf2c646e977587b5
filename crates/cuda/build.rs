//! Embeds `kernels/`, and declares in Rust what those files share with the host, so that each
//! layout is written once.
//!
//! Every file becomes a module of `runtime::kernels`. It gets the file's `struct Args`, its enums, and
//! its structs that are marked `SHARED`. Fields come before methods, one declaration a line.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

struct File {
    /// Relative to `kernels/`, as includes spell it.
    name: String,
    path: PathBuf,
    text: String,
}

fn main() {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR").unwrap()).join("../../kernels");
    println!("cargo::rerun-if-changed=../../kernels");
    let mut files = Vec::new();
    for folder in fs::read_dir(&root).unwrap() {
        for entry in fs::read_dir(folder.unwrap().path()).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
                let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
                files.push(File { name, text: fs::read_to_string(&path).unwrap(), path });
            }
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));

    let mut code: String = files.iter().map(|file| module(file, &files)).collect();
    let all: Vec<_> = files.iter().map(|file| format!("{}::FILE", file.module())).collect();
    code += &format!("pub const FILES: &[File] = &[{}];\n", all.join(", "));
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("kernels.rs"), code).unwrap();
}

impl File {
    fn module(&self) -> &str {
        self.path.file_stem().unwrap().to_str().unwrap()
    }

    /// Each declaration's name, its first line, and the lines after that.
    fn declarations(&self) -> impl Iterator<Item = (&str, &str, impl Iterator<Item = &str>)> {
        let code = || self.text.lines().map(|line| line.split("//").next().unwrap().trim_end());
        code().enumerate().filter_map(move |(index, line)| {
            let starts = ["struct Args ", "SHARED struct ", "enum "];
            let start = starts.iter().any(|start| line.starts_with(start)).then_some(line)?;
            let name = start.split([':', '{']).next()?.split_whitespace().last()?;
            Some((name, line, code().skip(index + 1)))
        })
    }
}

fn module(file: &File, files: &[File]) -> String {
    let mut code = format!(
        "pub mod {} {{\npub const FILE: super::File = super::File {{ name: {:?}, text: include_str!({:?}) }};\n",
        file.module(),
        file.name,
        file.path
    );
    for (name, first, rest) in file.declarations() {
        code += &match first.starts_with("enum") {
            true => enumeration(name, first, rest),
            false => structure(name, first, rest, |kind| rust_type(kind, file, files)),
        };
    }
    code + "}\n"
}

fn enumeration<'a>(name: &str, first: &'a str, rest: impl Iterator<Item = &'a str>) -> String {
    let text: String = [first].into_iter().chain(rest).collect();
    let variants = text.split(['{', '}']).nth(1).unwrap().split(',').map(str::trim);
    let camel_case = |variant: &str| -> String {
        variant.split('_').map(|word| word[..1].to_owned() + &word[1..].to_lowercase()).collect()
    };
    let variants: Vec<_> = variants.filter(|variant| !variant.is_empty()).map(camel_case).collect();
    format!(
        "#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]\n#[repr(u32)]\npub enum {name} {{ {} }}\n",
        variants.join(", ")
    )
}

fn structure<'a>(
    name: &str,
    first: &str,
    rest: impl Iterator<Item = &'a str>,
    rust_type: impl Fn(&str) -> String,
) -> String {
    let mut fields = String::new();
    let lines = rest.filter(|line| !line.is_empty());
    for line in lines.take_while(|line| line.ends_with(';') && !line.contains(['(', '}'])) {
        let mut names: Vec<_> = line.trim_matches([' ', ';']).split(", ").collect();
        let (kind, first_name) = names[0].rsplit_once(' ').expect("a field has a type");
        names[0] = first_name;
        for name in names {
            fields += &match name.trim_end_matches(']').split_once('[') {
                Some((name, length)) if length.parse::<usize>().is_ok() => {
                    format!("pub {name}: [{}; {length}],\n", rust_type(kind))
                }
                Some((name, length)) => {
                    format!("pub {name}: [{}; super::{length}],\n", rust_type(kind))
                }
                None => format!("pub {name}: {},\n", rust_type(kind)),
            };
        }
    }
    let alignment = first.split(['(', ')']).nth(1).map(|bytes| format!(", align({bytes})"));
    // Only plain numbers can be laid out as the words of a step.
    let is_plain =
        name != "Args" && !["Address", "bool", "Gate"].iter().any(|x| fields.contains(x));
    let plain = if is_plain { ", PartialEq, bytemuck::Pod, bytemuck::Zeroable" } else { "" };
    format!(
        "#[derive(Clone, Copy, Debug{plain})]\n#[repr(C{})]\npub struct {name} {{\n{fields}}}\n",
        alignment.unwrap_or_default()
    )
}

fn rust_type(kind: &str, file: &File, files: &[File]) -> String {
    match kind {
        // The only negative number that the host writes is `NONE`.
        "int" | "u32" => "u32".into(),
        "unsigned short" => "u16".into(),
        "float" => "f32".into(),
        "u64" | "bool" => kind.into(),
        _ if kind.starts_with("Optional<") => "Option<super::Address>".into(),
        _ if kind.ends_with('*') => "super::Address".into(),
        _ => {
            let headers = files.iter().filter(|file| file.name.ends_with(".cuh"));
            let declares = |file: &&File| file.declarations().any(|(name, ..)| name == kind);
            let home = [file].into_iter().chain(headers).find(declares);
            let home = home.unwrap_or_else(|| panic!("{}: {kind} is not SHARED", file.name));
            format!("super::{}::{kind}", home.module())
        }
    }
}
