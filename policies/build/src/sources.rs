//! Finds the built-in policies, and digests everything that they are written in.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// The folders of `policies` that hold no built-in.
const OTHER_FOLDERS: [&str; 3] = ["build", "examples", "sdk"];

/// The built-ins' folder names, sorted.
pub fn policies(root: &Path) -> Result<Vec<String>> {
    let folder = root.join("policies");
    let mut names = entries(&folder)?;
    names.retain(|name| !OTHER_FOLDERS.contains(&name.as_str()) && folder.join(name).join("Cargo.toml").is_file());
    Ok(names)
}

/// A SHA-256 of the WIT, the SDK and the built-ins, without their tests, that is the same on every system.
pub fn digest(root: &Path) -> Result<String> {
    let mut digest = Sha256::new();
    add(&mut digest, root, "wit")?;
    for name in policies(root)?.iter().map(String::as_str).chain(["sdk"]) {
        add(&mut digest, root, &format!("policies/{name}/Cargo.toml"))?;
        add(&mut digest, root, &format!("policies/{name}/src"))?;
    }
    Ok(hex::encode(digest.finalize()))
}

/// Adds the source file at `relative`, or all source files below it.
fn add(digest: &mut Sha256, root: &Path, relative: &str) -> Result<()> {
    let path = root.join(relative);
    if path.is_dir() {
        for name in entries(&path)? {
            add(digest, root, &format!("{relative}/{name}"))?;
        }
    } else if is_source(relative) {
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        digest.update(format!("{relative}\0{}\0", normalized(&text)));
    }
    Ok(())
}

fn is_source(path: &str) -> bool {
    [".rs", ".toml", ".wit"].iter().any(|extension| path.ends_with(extension)) && !path.ends_with("/tests.rs")
}

fn normalized(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

/// A folder's names, sorted, without the hidden files that editors leave.
fn entries(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_follows_sources_but_not_line_endings_or_tests() {
        let root = std::env::temp_dir().join(format!("pointsman-builtins-{}", std::process::id()));
        let digest_after = |path: &str, text: &str| {
            fs::write(root.join(path), text).unwrap();
            digest(&root).unwrap()
        };
        for folder in ["wit", "policies/sdk/src", "policies/mine/src"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        fs::write(root.join("policies/sdk/Cargo.toml"), "").unwrap();

        let mut last = digest_after("policies/mine/Cargo.toml", "");
        for path in ["wit/policy.wit", "policies/sdk/src/lib.rs", "policies/mine/src/lib.rs"] {
            let changed = digest_after(path, "a\nb\n");
            assert_ne!(changed, last, "{path}");
            last = digest_after(path, "\u{feff}a\r\nb\r\n");
            assert_eq!(changed, last, "{path}");
        }
        assert_eq!(digest_after("policies/mine/src/tests.rs", "a"), last);
        fs::remove_dir_all(&root).unwrap();
    }
}
