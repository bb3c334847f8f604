//! `pointsman policy new`: writes a project from a template, with this gateway's WIT and its bindings.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use wit_bindgen_core::{Files, WorldGenerator};

use crate::cli::output::Page;
use pointsman_wasm::wit;

/// Ends every template's README.
const NEXT_STEPS: &str = include_str!("../../../templates/next-steps.md");
/// Where wit-bindgen-go expects its support packages. The template has its own, so Go needs no network.
const GO_SUPPORT: &str = "go.bytecodealliance.org/pkg/wit/";
const GO_BINDINGS: &str = "policy/bindings";

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    #[value(alias = "rs")]
    Rust,
    #[value(alias = "py")]
    Python,
    #[value(alias = "javascript")]
    Js,
    C,
    /// Experimental
    #[value(alias = "golang")]
    Go,
}

#[derive(Args)]
pub struct NewArgs {
    /// The language to write the policy in
    #[arg(long, alias = "language", value_enum, ignore_case = true)]
    lang: Language,
    /// A new or empty folder
    dir: PathBuf,
}

struct Template {
    /// The file that holds the rule.
    source: &'static str,
    needs: &'static str,
    ignored: &'static str,
    files: &'static [(&'static str, &'static str)],
}

/// A manifest's name ends in `.in` here, since cargo would leave its folder out of our package.
macro_rules! files {
    ($folder:literal: $($path:literal),*) => {
        &[$(($path, include_str!(concat!("../../../templates/", $folder, "/", $path)))),*]
    };
}

impl Language {
    fn template(self) -> Template {
        match self {
            Self::Rust => Template {
                source: "src/lib.rs",
                needs: "Rust, after `rustup target add wasm32-unknown-unknown`",
                ignored: "/target/\n",
                files: files!("rust": "README.md", "build.sh", "Cargo.toml.in", "src/lib.rs", "sdk/Cargo.toml.in",
                    "sdk/src/lib.rs", "sdk/src/choose.rs", "sdk/src/hashing.rs", "sdk/src/settings.rs",
                    "sdk/src/testing.rs", "sdk/src/wasm.rs"),
            },
            Self::Python => Template {
                source: "policy.py",
                needs: "Python 3 with venv and pip",
                ignored: "/.venv/\n/stubs/\n__pycache__/\n",
                files: files!("python": "README.md", "build.sh", "requirements.txt", "policy.py", "pointsman.py",
                    "exports.py"),
            },
            Self::Js => Template {
                source: "policy.js",
                needs: "Node.js 20 or later, with npm",
                ignored: "/node_modules/\n/types/\n",
                files: files!("js": "README.md", "build.sh", "package.json", "jsconfig.json", "bundle.config.mjs", "policy.js", "pointsman.js", "exports.js"),
            },
            Self::C => Template {
                source: "policy.c",
                needs: "clang, lld and wasi-libc, or the WASI SDK",
                ignored: "",
                files: files!("c": "README.md", "build.sh", "policy.c", "pointsman.h", "pointsman.c"),
            },
            Self::Go => Template {
                source: "policy.go",
                needs: "Go 1.25 or later",
                ignored: "",
                files: files!("go": "README.md", "build.sh", "go.mod", "policy.go", "pointsman/pointsman.go",
                    "bindings/runtime/runtime.go", "bindings/types/types.go",
                    "bindings/export_pointsman_routing_policy/hooks.go",
                    "bindings/export_pointsman_routing_observer/hooks.go"),
            },
        }
    }

    /// Python and JavaScript generate theirs as they build, and Rust's SDK does.
    fn bindings(self) -> anyhow::Result<Vec<(String, String)>> {
        let mut generator: Box<dyn WorldGenerator> = match self {
            Self::Rust | Self::Python | Self::Js => return Ok(Vec::new()),
            Self::C => wit_bindgen_c::Opts {
                autodrop_borrows: wit_bindgen_c::Enabled::Yes,
                // That file only embeds the WIT, which the gateway supplies.
                no_object_file: true,
                rename_world: Some("bindings".to_owned()),
                rename: vec![("pointsman:routing/host@1.0.0".to_owned(), "host".to_owned())],
                ..Default::default()
            }
            .build(),
            Self::Go => wit_bindgen_go::Opts { pkg_name: Some(GO_BINDINGS.to_owned()), ..Default::default() }.build(),
        };
        let (mut resolve, world) = wit::world(true)?;
        let mut files = Files::default();
        generator.generate(&mut resolve, world, &mut files)?;
        let placed = files.iter().map(|(path, bytes)| {
            let text = str::from_utf8(bytes)?.replace(GO_SUPPORT, &format!("{GO_BINDINGS}/"));
            Ok((format!("bindings/{path}"), text))
        });
        placed.collect()
    }
}

pub fn run(NewArgs { lang, dir }: &NewArgs) -> anyhow::Result<()> {
    let is_empty = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        listing => listing.with_context(|| format!("{} cannot be the project's folder", dir.display()))?.count() == 0,
    };
    ensure!(is_empty, "{} is not empty; name a new or an empty folder", dir.display());

    let Template { source, needs, ignored, files } = lang.template();
    let mut project = lang.bindings()?;
    project.extend(files.iter().map(|&(path, text)| {
        let text = if path == "README.md" { format!("{text}\n{NEXT_STEPS}") } else { text.to_owned() };
        (path.trim_end_matches(".in").to_owned(), text)
    }));
    let wit_path = if matches!(lang, Language::Rust) { "sdk/wit/policy.wit" } else { "wit/policy.wit" };
    project.push((wit_path.to_owned(), wit::TEXT.to_owned()));
    project.push((".gitignore".to_owned(), format!("/policy.wasm\n{ignored}")));
    for (path, text) in &project {
        let path = dir.join(path);
        create(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }

    let mut page = Page::default();
    page.line(format!("The rule is in {}. Building it needs {needs}.", dir.join(source).display()));
    page.line("");
    let enter = format!("cd {}", shell_word(&dir.to_string_lossy()));
    let steps = [&enter, "sh build.sh", "pointsman policy check policy.wasm", "pointsman policy push policy.wasm"];
    page.table(1, steps.map(|step| [step]));
    page.print()
}

fn create(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mode = if text.starts_with("#!") { 0o777 } else { 0o666 };
    fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
