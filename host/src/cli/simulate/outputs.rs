//! Where results go: to files, or with `-` to standard output.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::scenario::ScenarioArgs;

pub fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Refuses now what would fail after the run, or would destroy one of its inputs.
pub fn check(outputs: &[&PathBuf], args: &ScenarioArgs) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let policies = args.lineup.0.iter().filter_map(|entry| entry.source.file());
    let filters = args.filters.0.iter().filter_map(|spec| spec.source.file());
    let inputs = args.trace.iter().chain(&args.config).map(PathBuf::as_path).chain(policies).chain(filters);
    let inputs: Vec<_> = inputs.filter_map(identity).collect();

    for (at, path) in outputs.iter().enumerate() {
        let shown = path.display();
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        ensure!(!outputs[..at].contains(path), "two outputs name the same file, {shown}");
        ensure!(folder.is_none_or(Path::is_dir), "cannot write {shown}: its folder does not exist");
        let is_in_trace = identity(folder.unwrap_or(Path::new("."))).is_some_and(|folder| inputs.contains(&folder));
        ensure!(!is_in_trace || is_stdout(path), "cannot write {shown}: its folder is an input");
        ensure!(identity(path).is_none_or(|file| !inputs.contains(&file)), "cannot write {shown}: it is an input");
    }
    Ok(())
}

/// A reader that leaves early, as `head` does, is no error.
pub fn write(path: &Path, content: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let write = || {
        let file: Box<dyn Write> =
            if is_stdout(path) { Box::new(std::io::stdout()) } else { Box::new(File::create(path)?) };
        let mut out = BufWriter::new(file);
        content(&mut out).and_then(|()| out.flush())
    };
    let written = write().or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) });
    written.with_context(|| format!("cannot write {}", path.display()))
}
