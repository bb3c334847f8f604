//! Compiles policy crates to core WebAssembly modules that hold no path of this machine.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

const TARGET: &str = "wasm32-unknown-unknown";
const PROFILE: &str = "policy";
/// Speeds up hashing and the loops over columns, and changes no result.
const SIMD: &str = "-Ctarget-feature=+simd128";
/// Names a `cargo` to use in place of the one on `PATH`, for when that one lacks the target.
const CARGO_VARIABLE: &str = "POINTSMAN_WASM_CARGO";

/// Builds the crates in the named folders of `policies`, and gives their modules' paths in the same order.
pub fn modules(root: &Path, policies: &[String]) -> Result<Vec<PathBuf>> {
    let toolchain = Toolchain::from_env()?;
    let sysroot = toolchain.sysroot(root)?;
    ensure!(
        sysroot.join("lib/rustlib").join(TARGET).is_dir(),
        "the Rust toolchain in {} cannot build WebAssembly: run `rustup target add {TARGET}`, \
         or set {CARGO_VARIABLE} to the cargo of a toolchain that can",
        sysroot.display()
    );

    // A folder of its own, so that these flags and this toolchain do not invalidate the gateway's build.
    let shared = env::var_os("CARGO_TARGET_DIR").map_or_else(|| root.join("target"), PathBuf::from);
    let target_dir = std::path::absolute(shared.join("builtins"))?;

    let mut rustflags = vec![SIMD.to_owned()];
    rustflags.extend(remap_flags(root, &sysroot));
    let status = toolchain
        .command(&toolchain.cargo, root)?
        .args(["build", "--target", TARGET, "--profile", PROFILE, "--target-dir"])
        .arg(&target_dir)
        .args(policies.iter().map(|policy| format!("--package=policy-{policy}")))
        .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
        .status()
        .with_context(|| format!("cannot run {}", toolchain.cargo.display()))?;
    ensure!(status.success(), "the policies did not compile");

    let built = target_dir.join(TARGET).join(PROFILE);
    Ok(policies.iter().map(|policy| built.join(format!("policy_{}", crate::file_name(policy)))).collect())
}

/// The flags that keep this machine's paths out of panic messages. Of the prefixes that match a path, rustc takes
/// the last.
fn remap_flags(root: &Path, sysroot: &Path) -> Vec<String> {
    let mut prefixes = vec![(root.to_owned(), "pointsman"), (sysroot.to_owned(), "rust")];
    if let Some(home) = cargo_home() {
        let registries = fs::read_dir(home.join("registry/src")).into_iter().flatten().flatten();
        prefixes.push((home, "cargo"));
        prefixes.extend(registries.map(|registry| (registry.path(), "crates")));
    }
    prefixes.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())).collect()
}

fn cargo_home() -> Option<PathBuf> {
    match env::var_os("CARGO_HOME") {
        Some(home) => Some(home.into()),
        None => Some(env::home_dir()?.join(".cargo")),
    }
}

struct Toolchain {
    cargo: PathBuf,
    /// The folder of a cargo that was named, where its rustc is too.
    folder: Option<PathBuf>,
}

impl Toolchain {
    fn from_env() -> Result<Self> {
        let Some(named) = env::var_os(CARGO_VARIABLE).filter(|named| !named.is_empty()) else {
            return Ok(Self { cargo: "cargo".into(), folder: None });
        };
        let cargo = std::path::absolute(named)?;
        ensure!(cargo.is_file(), "{CARGO_VARIABLE} must be the path of a cargo, but {} is no file", cargo.display());
        Ok(Self { folder: cargo.parent().map(Path::to_owned), cargo })
    }

    fn sysroot(&self, root: &Path) -> Result<PathBuf> {
        let mut rustc = self.command(Path::new("rustc"), root)?;
        let output = rustc.args(["--print", "sysroot"]).output().context("cannot run rustc")?;
        ensure!(output.status.success(), "rustc failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    fn command(&self, program: &Path, root: &Path) -> Result<Command> {
        let mut command = Command::new(program);
        command.current_dir(root);
        if let Some(folder) = &self.folder {
            let path = env::var_os("PATH").unwrap_or_default();
            command.env("PATH", env::join_paths([folder.clone()].into_iter().chain(env::split_paths(&path)))?);
            // These variables point at the toolchain that is running this program.
            for (name, _) in env::vars_os() {
                if name.to_str().is_some_and(|name| name.starts_with("RUSTC") || name.starts_with("RUSTUP")) {
                    command.env_remove(name);
                }
            }
        }
        Ok(command)
    }
}
