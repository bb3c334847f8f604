//! `pointsman policy new`: writes a project from a template, with this gateway's WIT and its bindings.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use pointsman_core::policy::Kind;
use wit_bindgen_core::{Files, WorldGenerator};

use crate::cli::output::Page;
use pointsman_wasm::wit;

/// Ends every template's README.
const NEXT_STEPS: &str = include_str!("../../../templates/next-steps.md");
const FILTER_NEXT_STEPS: &str = include_str!("../../../templates/filter-next-steps.md");
/// Where wit-bindgen-go expects its support packages. The template has its own, so Go needs no network.
const GO_SUPPORT: &str = "go.bytecodealliance.org/pkg/wit/";
const GO_BINDINGS: &str = "policy/bindings";

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    Python,
    #[value(alias = "javascript")]
    Js,
    C,
    /// Experimental
    Go,
}

#[derive(Args)]
pub struct NewArgs {
    /// The language to write the policy in
    #[arg(long, value_enum, ignore_case = true)]
    lang: Language,
    /// A policy chooses the worker. A filter adds a rule to whichever policy does
    #[arg(long, default_value = "policy", ignore_case = true, value_parser = PossibleValuesParser::new(["policy", "filter"])
        .map(|kind| if kind.eq_ignore_ascii_case("filter") { Kind::Filter } else { Kind::Policy }))]
    kind: Kind,
    /// A new or empty folder
    dir: PathBuf,
}

type Sources = &'static [(&'static str, &'static str)];

struct Template {
    /// The file that holds the rule.
    source: &'static str,
    needs: &'static str,
    ignored: &'static str,
    /// The files of both kinds. They are written for a policy, and for a filter the world and file names are replaced.
    shared: Sources,
    own: Sources,
}

/// A manifest's name ends in `.in` here, since cargo would leave its folder out of our package.
macro_rules! files {
    ($folder:literal: $($path:literal),*) => {
        &[$(($path, include_str!(concat!("../../../templates/", $folder, "/", $path)))),*]
    };
}

impl Language {
    fn template(self, kind: Kind) -> Template {
        let is_policy = kind == Kind::Policy;
        match self {
            Self::Rust => Template {
                source: "src/lib.rs",
                needs: "Rust, after `rustup target add wasm32-unknown-unknown`",
                ignored: "/target/\n",
                shared: files!("rust": "build.sh", "Cargo.toml.in", "sdk/Cargo.toml.in", "sdk/src/lib.rs", "sdk/src/choose.rs",
                    "sdk/src/filter.rs", "sdk/src/hashing.rs", "sdk/src/limit.rs", "sdk/src/settings.rs", "sdk/src/testing.rs",
                    "sdk/src/testing/request.rs", "sdk/src/testing/workers.rs", "sdk/src/wasm.rs"),
                own: if is_policy {
                    files!("rust": "README.md", "src/lib.rs")
                } else {
                    files!("rust/filter": "README.md", "src/lib.rs")
                },
            },
            Self::Python => Template {
                source: if is_policy { "policy.py" } else { "rule.py" },
                needs: "Python 3 with venv and pip",
                ignored: "/.venv/\n/stubs/\n__pycache__/\n",
                shared: files!("python": "build.sh", "requirements.txt", "conftest.py", "testing.py"),
                own: if is_policy {
                    files!("python": "README.md", "policy.py", "pointsman.py", "exports.py", "test_policy.py")
                } else {
                    files!("python/filter": "README.md", "rule.py", "pointsman.py", "exports.py", "test_rule.py")
                },
            },
            Self::Js => Template {
                source: if is_policy { "policy.js" } else { "filter.js" },
                needs: "Node.js 20 or later, with npm",
                ignored: "/node_modules/\n/types/\n",
                shared: files!("js": "build.sh", "package.json", "jsconfig.json", "bundle.config.mjs", "exports.js", "test/kit.js", "test/register.js"),
                own: if is_policy {
                    files!("js": "README.md", "policy.js", "pointsman.js", "test/policy.test.js")
                } else {
                    files!("js/filter": "README.md", "filter.js", "pointsman.js", "test/filter.test.js")
                },
            },
            Self::C => Template {
                source: if is_policy { "policy.c" } else { "filter.c" },
                needs: "clang, lld and wasi-libc, or the WASI SDK",
                ignored: "",
                shared: files!("c": "build.sh", "pointsman.h", "pointsman.c"),
                own: if is_policy {
                    files!("c": "README.md", "policy.c", "exports.h", "exports.c")
                } else {
                    files!("c/filter": "README.md", "filter.c", "exports.h", "exports.c")
                },
            },
            Self::Go => Template {
                source: if is_policy { "policy.go" } else { "filter.go" },
                needs: "Go 1.25 or later",
                ignored: "",
                shared: files!("go": "build.sh", "go.mod", "pointsman/pointsman.go", "bindings/runtime/runtime.go",
                    "bindings/types/types.go", "bindings/export_pointsman_routing_observer/hooks.go"),
                own: if is_policy {
                    files!("go": "README.md", "policy.go", "pointsman/exports.go", "bindings/export_pointsman_routing_policy/hooks.go")
                } else {
                    files!("go/filter": "README.md", "filter.go", "pointsman/exports.go", "bindings/export_pointsman_routing_filter/hooks.go")
                },
            },
        }
    }

    /// The paths and texts of the WIT's bindings. Rust, Python and JavaScript generate theirs as they build.
    fn bindings(self, kind: Kind) -> anyhow::Result<Vec<(String, String)>> {
        let mut generator: Box<dyn WorldGenerator> = match self {
            Self::Rust | Self::Python | Self::Js => return Ok(Vec::new()),
            Self::C => wit_bindgen_c::Opts {
                autodrop_borrows: wit_bindgen_c::Enabled::Yes,
                // That file only embeds the WIT, which the gateway supplies.
                no_object_file: true,
                rename_world: Some("bindings".to_owned()),
                rename: vec![(format!("pointsman:routing/host@{}", wit::VERSION), "host".to_owned())],
                ..Default::default()
            }
            .build(),
            Self::Go => wit_bindgen_go::Opts { pkg_name: Some(GO_BINDINGS.to_owned()), ..Default::default() }.build(),
        };
        let (mut resolve, world) = wit::world(wit::VERSION, kind, true)?;
        let mut files = Files::default();
        generator.generate(&mut resolve, world, &mut files)?;
        let placed = files.iter().map(|(path, bytes)| {
            let text = str::from_utf8(bytes)?.replace(GO_SUPPORT, &format!("{GO_BINDINGS}/"));
            Ok((format!("bindings/{path}"), text))
        });
        placed.collect()
    }
}

pub fn run(NewArgs { lang, kind, dir }: &NewArgs) -> anyhow::Result<()> {
    let is_empty = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        listing => listing.with_context(|| format!("{} cannot be the project's folder", dir.display()))?.count() == 0,
    };
    ensure!(is_empty, "{} is not empty; name a new or an empty folder", dir.display());

    let Template { source, needs, ignored, shared, own } = lang.template(*kind);
    let mut project = lang.bindings(*kind)?;
    project.extend(shared.iter().map(|&(path, text)| {
        let text = text
            .replace("learning-policy", &format!("learning-{kind}"))
            .replace("./policy.js", &format!("./{kind}.js"));
        (path.trim_end_matches(".in").to_owned(), text.replace(" policy.wasm", &format!(" {kind}.wasm")))
    }));
    let next_steps = if *kind == Kind::Policy { NEXT_STEPS } else { FILTER_NEXT_STEPS };
    project.extend(own.iter().map(|&(path, text)| {
        (path.to_owned(), if path == "README.md" { format!("{text}\n{next_steps}") } else { text.to_owned() })
    }));
    let wit_path = if matches!(lang, Language::Rust) { "sdk/wit/policy.wit" } else { "wit/policy.wit" };
    project.push((wit_path.to_owned(), wit::TEXT.to_owned()));
    project.push((".gitignore".to_owned(), format!("/{kind}.wasm\n{ignored}")));
    for (path, text) in &project {
        let path = dir.join(path);
        create(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }

    let mut page = Page::default();
    page.line(format!("The rule is in {}. Building it needs {needs}.", dir.join(source).display()));
    page.line("");
    let enter = format!("cd {}", shell_word(&dir.to_string_lossy()));
    page.table(1, [[enter], [format!("pointsman {kind} push . --watch")]]);
    page.line("");
    page.line(format!(
        "That builds it, checks it and puts it live, at each save. `sh build.sh` only writes {kind}.wasm."
    ));
    page.print()
}

fn create(path: &Path, text: &str) -> std::io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mode = if text.starts_with("#!") { 0o777 } else { 0o666 };
    fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
