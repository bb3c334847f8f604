//! Decides whether some bytes are a policy, and tells their author how to mend them if not.

use std::borrow::Cow;

use pointsman_core::policy::{Fault, Kind};
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wasmparser::{Import, Parser, Payload};
use wasmtime::component::Component;
use wit_component::{ComponentEncoder, StringEncoding};

/// The version of the WIT that this gateway implements.
const VERSION: Version = Version { major: 1, minor: 2 };
const PACKAGE: &str = "pointsman:routing/";
/// The interfaces that a rule exports. wasmtime finds each under any version 1.x.
pub(super) const POLICY: &str = "pointsman:routing/policy@1.2.0";
pub(super) const FILTER: &str = "pointsman:routing/filter@1.2.0";
pub(super) const OBSERVER: &str = "pointsman:routing/observer@1.2.0";

const GET_WIT: &str = "`pointsman policy new` writes a project with this gateway's WIT and a build command";

#[derive(PartialEq, PartialOrd)]
struct Version {
    major: u64,
    minor: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("the compiler's threads could not be started: {0}")]
    Threads(String),
    #[error("the policy is larger than the limit of {0} bytes; raise --policy-max-size")]
    TooLarge(usize),
    #[error("this is not WebAssembly; give the built .wasm file, not its source or a compiled cache")]
    NotWasm,
    #[error("this is not valid WebAssembly, or it is cut short: {0}")]
    Invalid(String),
    #[error("this core module cannot be made a component: {0}. Its imports and exports must match the WIT; {GET_WIT}")]
    Unwrappable(String),
    #[error(
        "this does not export {POLICY} or {FILTER}; it exports {0}. Build it for the world `routing-policy`, \
         `learning-policy`, `routing-filter` or `learning-filter`; {GET_WIT}"
    )]
    WrongWorld(String),
    #[error(
        "the policy was built for {0}, and this gateway has version {major}.{minor} of the WIT. Upgrade the \
         gateway, or rebuild the policy against the older WIT; {GET_WIT}",
        major = VERSION.major, minor = VERSION.minor
    )]
    TooNew(String),
    #[error(
        "the policy imports {0}, but policies have no network. Remove that import; with jco, add \
         `--disable http fetch-event`"
    )]
    ImportsHttp(String),
    #[error(
        "the policy imports something that the gateway does not provide: {0}. Policies may import only \
         pointsman:routing/host and WASI 0.2; remove the import, or upgrade the gateway if the WIT is newer"
    )]
    MissingImport(String),
    #[error("the export `{name}` does not match the WIT: {cause}. Rebuild with fresh bindings; {GET_WIT}")]
    Signature { name: &'static str, cause: String },
    #[error("the policy failed to start: {}{}{}", .0, if .0.output.is_empty() { "" } else { "\n" }, .0.output)]
    Start(Fault),
    #[error("the policy refused its settings: {0}")]
    Settings(String),
}

/// The WIT itself, for the projects that `policy new` writes and for modules that come without it.
pub mod wit {
    use pointsman_core::policy::Kind;
    use wit_parser::{Resolve, WorldId};

    pub const TEXT: &str = include_str!("../wit/policy.wit");

    pub const VERSION: &str = "1.2.0";

    /// Each version only adds to the last, so this text serves under an earlier version's number too.
    pub fn world(version: &str, kind: Kind, observes: bool) -> anyhow::Result<(Resolve, WorldId)> {
        let mut resolve = Resolve::default();
        let text = TEXT.replacen(&format!("@{VERSION};"), &format!("@{version};"), 1);
        let package = resolve.push_str("policy.wit", &text)?;

        let name = format!("{}-{kind}", if observes { "learning" } else { "routing" });
        let world = resolve.select_world(&[package], Some(&name))?;
        Ok((resolve, world))
    }
}

/// Passes a component through, and wraps a core module.
pub(super) fn as_component(bytes: &[u8]) -> Result<Cow<'_, [u8]>, LoadError> {
    if Parser::is_component(bytes) {
        return Ok(Cow::Borrowed(bytes));
    }
    if !Parser::is_core_wasm(bytes) {
        return Err(LoadError::NotWasm);
    }

    let module = CoreModule::read(bytes).map_err(|cause| LoadError::Invalid(cause.to_string()))?;
    refuse_too_new(module.imports.iter().map(|import| import.module).chain(module.exports.iter().copied()))?;
    // A linker imports from "env" the functions that it found no definition of.
    if let Some(Import { name, .. }) = module.imports.iter().find(|import| import.module == "env") {
        return Err(LoadError::MissingImport(format!("`{name}`, which the linker left undefined")));
    }
    module.wrap(bytes).map(Cow::Owned).map_err(|cause| LoadError::Unwrappable(format!("{cause:#}")))
}

#[derive(Default)]
struct CoreModule<'a> {
    imports: Vec<Import<'a>>,
    exports: Vec<&'a str>,
    has_wit: bool,
}

impl<'a> CoreModule<'a> {
    fn read(bytes: &'a [u8]) -> wasmparser::Result<Self> {
        let mut module = Self::default();
        for payload in Parser::new(0).parse_all(bytes) {
            match payload? {
                Payload::ImportSection(section) => {
                    for import in section.into_imports() {
                        module.imports.push(import?);
                    }
                }
                Payload::ExportSection(section) => {
                    module.exports =
                        section.into_iter().map(|export| Ok(export?.name)).collect::<wasmparser::Result<_>>()?;
                }
                Payload::CustomSection(section) => module.has_wit |= section.name().starts_with("component-type"),
                _ => {}
            }
        }
        Ok(module)
    }

    /// The version in the name under which the module exports one of our interfaces.
    fn exported_version(&self, interface: &str) -> Option<&'a str> {
        let prefix = format!("{PACKAGE}{interface}@");
        self.exports.iter().find_map(|name| name.strip_prefix(&prefix)?.split('#').next())
    }

    /// Makes a component of the module. Go's linker cannot embed a WIT, so a module without one is given ours, if it
    /// exports our names.
    fn wrap(&self, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
        let kinds = [Kind::Policy, Kind::Filter];
        let exported = kinds.into_iter().find_map(|kind| Some((kind, self.exported_version(&kind.to_string())?)));

        let mut bytes = Cow::Borrowed(bytes);
        if !self.has_wit
            && let Some((kind, version)) = exported
        {
            let (resolve, world) = wit::world(version, kind, self.exported_version("observer").is_some())?;
            wit_component::embed_component_metadata(bytes.to_mut(), &resolve, world, StringEncoding::UTF8)?;
        }

        ComponentEncoder::default()
            .module(&bytes)?
            .adapter(WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER)?
            .validate(true)
            .encode()
    }
}

/// What a component needs and offers beyond the least that a policy must.
pub(super) struct Shape {
    pub uses_wasi: bool,
    pub observes: bool,
    pub kind: Kind,
}

/// A component that is both a policy and a filter is taken as `wanted`.
pub(super) fn inspect(component: &Component, wanted: Kind) -> Result<Shape, LoadError> {
    let engine = component.engine();
    let ty = component.component_type();
    let imports: Vec<_> = ty.imports(engine).map(|(name, _)| name).collect();
    let exports: Vec<_> = ty.exports(engine).map(|(name, _)| name).collect();
    refuse_too_new(imports.iter().chain(&exports).copied())?;

    let has_export = |name: &str| component.get_export_index(None, name).is_some();
    let kind = match (has_export(POLICY), has_export(FILTER)) {
        (true, true) => wanted,
        (true, false) => Kind::Policy,
        (false, true) => Kind::Filter,
        (false, false) => {
            let listed = exports[..exports.len().min(8)].join(", ");
            return Err(LoadError::WrongWorld(if listed.is_empty() { "nothing".to_owned() } else { listed }));
        }
    };

    if let Some(name) = imports.iter().find(|name| name.starts_with("wasi:http/")) {
        return Err(LoadError::ImportsHttp((*name).to_owned()));
    }
    Ok(Shape { kind, uses_wasi: imports.iter().any(|name| name.starts_with("wasi:")), observes: has_export(OBSERVER) })
}

fn refuse_too_new<'a>(mut names: impl Iterator<Item = &'a str>) -> Result<(), LoadError> {
    match names.find(|name| interface_version(name).is_some_and(|version| version > VERSION)) {
        Some(name) => Err(LoadError::TooNew(name.to_owned())),
        None => Ok(()),
    }
}

/// The version in the name of one of our interfaces. None for any other name.
fn interface_version(name: &str) -> Option<Version> {
    let (_, version) = name.strip_prefix(PACKAGE)?.split_once('@')?;
    let mut numbers = version.split('.');
    Some(Version { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
}
