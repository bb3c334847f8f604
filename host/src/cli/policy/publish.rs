//! `pointsman policy publish`: puts a component in an OCI registry.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use pointsman_core::policy::Kind;

use crate::config::options::SandboxOptions;
use crate::config::source::PolicySource;
use crate::files::read_bounded;
use crate::sources::registry::Registry;

#[derive(Args)]
pub struct PublishArgs {
    /// A built policy or filter
    file: PathBuf,
    /// Where it goes, as oci://REGISTRY/NAME:TAG. The login is read from Docker's config file
    #[arg(value_name = "oci://...")]
    reference: PolicySource,
    /// Registries that speak plain HTTP; one on loopback need not be named
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT")]
    oci_plain_http: Vec<String>,
    /// An authority to trust, beside the system's, in PEM; repeatable
    #[arg(long, value_name = "FILE")]
    ca_cert_path: Vec<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub async fn run(args: PublishArgs) -> anyhow::Result<()> {
    let reference = match &args.reference {
        PolicySource::Oci(reference) if reference.digest().is_none() => reference,
        _ => bail!("say where it goes as oci://REGISTRY/NAME:TAG"),
    };
    let max_bytes = args.sandbox.policy_max_size;
    let component = read_bounded(&args.file, max_bytes as u64)?;
    // Every gateway that follows the tag would refuse it.
    args.sandbox.runtime()?.load(Kind::Policy, &component).with_context(|| args.file.display().to_string())?;
    // The file's own time, so that publishing it again gives the same digest, and no gateway swaps for nothing.
    let modified = args.file.metadata().and_then(|file| file.modified());
    let created = modified.with_context(|| args.file.display().to_string())?.try_into()?;

    let registry = Registry {
        refresh: Duration::ZERO,
        plain_http: args.oci_plain_http,
        ca_files: args.ca_cert_path,
        max_bytes,
        cache_dir: None,
    };
    let digest = registry.publish(reference, component, created).await.with_context(|| args.reference.to_string())?;
    println!("{}@{digest}", args.reference);
    Ok(())
}
