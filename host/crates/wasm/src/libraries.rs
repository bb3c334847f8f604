//! Takes the large core modules out of a component, so that each is compiled once however often the rule is edited.
//!
//! Nearly all of a component in Python or JavaScript is its interpreter, which no edit changes. What is left, the *shell*,
//! imports those modules under their digests. JavaScript's engine and the rule's heap are one module, so that one's
//! memory and data move to a new module in the shell.
//!
//! wasmtime's own incremental cache still translates every function, which leaves over a third of the time.

use std::sync::Arc;

use anyhow::Context;
use sha2::{Digest, Sha256};
use wasm_encoder::reencode::{Reencode, ReencodeComponent};
use wasm_encoder::{
    ComponentAliasSection, ComponentImportSection, ComponentSectionId, ComponentTypeRef, CoreTypeSection, Encode,
    ExportKind, ExportSection, InstanceSection, ModuleArg, RawSection, SectionId,
};
use wasmparser::{BinaryReader, Instance, SectionLimited};
use wasmtime::Module;

use crate::module_type::module_type;

/// A smaller component compiles in about a second anyway.
const LEAST_COMPONENT_BYTES: usize = 3 << 20;
const LEAST_CODE_BYTES: usize = 128 << 10;
const HEADER_BYTES: usize = 8;
/// Before the digest, in the name of a library.
pub const PREFIX: &str = "library-x";
/// Where a library imports the memory that it has lost.
const HEAP: &str = "pointsman-heap";

/// A core module with much code and no data.
pub struct Library {
    pub name: String,
    pub wasm: Vec<u8>,
    /// The position of the module that it was, among the component's.
    position: u32,
    /// A module with that one's memory and data, if it had any data.
    heap: Option<wasm_encoder::Module>,
}

/// Those of a module or a component, without looking into them.
fn sections(wasm: &[u8]) -> wasmparser::Result<Vec<RawSection<'_>>> {
    let (mut reader, mut sections) = (BinaryReader::new(wasm, 0), Vec::new());
    reader.read_bytes(HEADER_BYTES)?;
    while !reader.eof() {
        let (id, length) = (reader.read_u8()?, reader.read_var_u32()?);
        sections.push(RawSection { id, data: reader.read_bytes(length as usize)? });
    }
    Ok(sections)
}

fn is_module(section: &RawSection<'_>) -> bool {
    section.id == ComponentSectionId::CoreModule as u8
}

/// None unless wit-component has made it. That instantiates each module once, and refers to modules nowhere else.
pub fn of(component: &[u8]) -> Vec<Library> {
    if component.len() < LEAST_COMPONENT_BYTES || !wasmparser::Parser::is_component(component) {
        return Vec::new();
    }
    let sections = sections(component).unwrap_or_default();
    let names_maker = |section: &RawSection<'_>| {
        section.id == 0
            && section.data.starts_with(b"\x09producers")
            && section.data.windows(13).any(|name| name == b"wit-component")
    };
    let modules = sections.iter().filter(|section| is_module(section) && sections.iter().any(names_maker));
    (0..).zip(modules).filter_map(|(position, module)| Library::new(position, module.data)).collect()
}

impl Library {
    fn new(position: u32, module: &[u8]) -> Option<Self> {
        let sections = sections(module).ok()?;
        let find = |id: SectionId| sections.iter().find(|section| section.id == id as u8);
        find(SectionId::Code).filter(|code| code.data.len() >= LEAST_CODE_BYTES)?;
        let (wasm, heap) = match find(SectionId::Data) {
            None => (module.to_vec(), None),
            Some(data) => {
                let memory = find(SectionId::Memory)?;
                let mut heap = wasm_encoder::Module::new();
                heap.section(memory)
                    .section(ExportSection::new().export("memory", ExportKind::Memory, 0))
                    .section(data);
                wasmparser::validate(heap.as_slice()).ok()?;
                (importing_memory(&sections, memory)?, Some(heap))
            }
        };
        Some(Self { name: format!("{PREFIX}{}", hex::encode(Sha256::digest(&wasm))), wasm, position, heap })
    }
}

/// The module without its data, and with an import in place of its only memory. That import has no least size, which
/// would change with the rule. If its code refers to the data, the result is not valid.
fn importing_memory(sections: &[RawSection<'_>], memory: &RawSection<'_>) -> Option<Vec<u8>> {
    let old = sections.iter().find(|section| section.id == SectionId::Import as u8)?.data;
    let memories = wasmparser::MemorySectionReader::new(BinaryReader::new(memory.data, 0)).ok()?;
    let [memory] = memories.into_iter().collect::<Result<Vec<_>, _>>().ok()?[..] else { return None };
    let mut imported = wasmparser::ImportSectionReader::new(BinaryReader::new(old, 0)).ok()?.into_imports();
    if imported.any(|import| !import.is_ok_and(|import| !matches!(import.ty, wasmparser::TypeRef::Memory(_)))) {
        return None;
    }

    let (mut reader, mut imports) = (BinaryReader::new(old, 0), Vec::new());
    (reader.read_var_u32().ok()? + 1).encode(&mut imports);
    imports.extend(&old[reader.current_position()..]);
    HEAP.encode(&mut imports);
    "memory".encode(&mut imports);
    wasm_encoder::EntityType::Memory(wasm_encoder::MemoryType { minimum: 0, ..memory.into() }).encode(&mut imports);

    let mut module = wasm_encoder::Module::new();
    for section in sections {
        if section.id == SectionId::Import as u8 {
            module.section(&RawSection { id: section.id, data: &imports });
        } else if ![SectionId::Memory, SectionId::Data, SectionId::DataCount].iter().any(|id| *id as u8 == section.id) {
            module.section(section);
        }
    }
    Some(module.finish())
}

/// The heaps and their instances come first in the shell, so all others move up by their number.
struct Shift(u32);

impl Reencode for Shift {
    type Error = std::convert::Infallible;
}

impl ReencodeComponent for Shift {
    fn module_index(&mut self, index: u32) -> u32 {
        index.saturating_add(self.0)
    }

    fn instance_index(&mut self, index: u32) -> u32 {
        index.saturating_add(self.0)
    }
}

/// `compiled` has the module of each library.
pub fn shell(component: &[u8], libraries: &[Library], compiled: &[Arc<Module>]) -> anyhow::Result<Vec<u8>> {
    let mut shell = wasm_encoder::Component::new();
    // For each heap, the position of its module.
    let mut heaps = Vec::new();
    for library in libraries {
        let Some(heap) = &library.heap else { continue };
        shell.section(&wasm_encoder::ModuleSection(heap));
        shell.section(InstanceSection::new().instantiate(heaps.len() as u32, Vec::<(&str, ModuleArg)>::new()));
        heaps.push(library.position);
    }

    let (mut shift, mut position) = (Shift(heaps.len() as u32), 0);
    for section in sections(component)? {
        let reader = BinaryReader::new(section.data, 0);
        if is_module(&section)
            && let Some(at) = libraries.iter().position(|library| library.position == position)
        {
            let mut types = CoreTypeSection::new();
            types.ty().module(&module_type(&compiled[at]).context("a module imports or exports an unknown type")?);
            let import = ComponentTypeRef::Module(at as u32);
            shell.section(&types).section(ComponentImportSection::new().import(&*libraries[at].name, import));
        } else if section.id == ComponentSectionId::CoreInstance as u8 {
            shell.section(&instances(SectionLimited::new(reader)?, &heaps, &mut shift)?);
        } else if section.id == ComponentSectionId::Alias as u8 {
            let mut aliases = ComponentAliasSection::new();
            shift.parse_component_alias_section(&mut aliases, SectionLimited::new(reader)?)?;
            shell.section(&aliases);
        } else {
            shell.section(&section);
        }
        position += u32::from(is_module(&section));
    }
    Ok(shell.finish())
}

/// The same instances, of which a library's gets its heap too.
fn instances(
    old: SectionLimited<'_, Instance<'_>>,
    heaps: &[u32],
    shift: &mut Shift,
) -> anyhow::Result<InstanceSection> {
    let mut instances = InstanceSection::new();
    for instance in old {
        match instance? {
            Instance::Instantiate { module_index, args } => {
                let mut args = Vec::from_iter(
                    args.iter().map(|arg| (arg.name, ModuleArg::Instance(shift.instance_index(arg.index)))),
                );
                args.extend(
                    heaps
                        .iter()
                        .position(|of| *of == module_index)
                        .map(|heap| (HEAP, ModuleArg::Instance(heap as u32))),
                );
                instances.instantiate(shift.module_index(module_index), args);
            }
            exports => shift.parse_instance(&mut instances, exports)?,
        }
    }
    Ok(instances)
}
