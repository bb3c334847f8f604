//! Takes the large core modules out of a component, so that each is compiled once however often the rule is edited.
//!
//! Nearly all of a component in Python or JavaScript is its interpreter, which no edit changes. What is left, the *shell*,
//! imports those modules under their digests. JavaScript's engine and the rule's heap are one module, so that module's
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
const MIN_COMPONENT_BYTES: usize = 3 << 20;
/// A module with less code stays in the shell.
const MIN_CODE_BYTES: usize = 128 << 10;
const HEADER_BYTES: usize = 8;
/// A library's name is this prefix and then its digest.
pub const PREFIX: &str = "library-x";
/// The module name under which a library imports the memory that was moved out of it.
const HEAP: &str = "pointsman-heap";

/// A core module with much code and no data.
pub struct Library {
    pub name: String,
    pub wasm: Vec<u8>,
    /// The position of the original module among the component's modules.
    position: u32,
    /// A module with the original's memory and data. None if the original had no data.
    heap: Option<wasm_encoder::Module>,
}

/// The sections of a module or a component, unparsed.
fn sections(wasm: &[u8]) -> wasmparser::Result<Vec<RawSection<'_>>> {
    let mut reader = BinaryReader::new(wasm, 0);
    reader.read_bytes(HEADER_BYTES)?;

    let mut sections = Vec::new();
    while !reader.eof() {
        let id = reader.read_u8()?;
        let length = reader.read_var_u32()?;
        sections.push(RawSection { id, data: reader.read_bytes(length as usize)? });
    }
    Ok(sections)
}

fn is_module(section: &RawSection<'_>) -> bool {
    section.id == ComponentSectionId::CoreModule as u8
}

fn find_section<'s, 'a>(sections: &'s [RawSection<'a>], id: SectionId) -> Option<&'s RawSection<'a>> {
    sections.iter().find(|section| section.id == id as u8)
}

/// Whether this is the custom section "producers", and lists wit-component.
fn credits_wit_component(section: &RawSection<'_>) -> bool {
    const TOOL: &[u8] = b"wit-component";
    section.id == ComponentSectionId::CoreCustom as u8
        && section.data.starts_with(b"\x09producers")
        && section.data.windows(TOOL.len()).any(|name| name == TOOL)
}

/// The component's libraries. There are none unless wit-component has made the component: [`shell`] relies on its
/// instantiating each module once, and referring to modules nowhere else.
pub fn extract(component: &[u8]) -> Vec<Library> {
    if component.len() < MIN_COMPONENT_BYTES || !wasmparser::Parser::is_component(component) {
        return Vec::new();
    }
    let sections = sections(component).unwrap_or_default();
    if !sections.iter().any(credits_wit_component) {
        return Vec::new();
    }

    let modules = sections.iter().filter(|section| is_module(section));
    (0..).zip(modules).filter_map(|(position, module)| Library::new(position, module.data)).collect()
}

impl Library {
    /// None if the module has little code, or if its data cannot be moved out.
    fn new(position: u32, module: &[u8]) -> Option<Self> {
        let sections = sections(module).ok()?;
        if find_section(&sections, SectionId::Code)?.data.len() < MIN_CODE_BYTES {
            return None;
        }

        let mut heap = None;
        let wasm = match find_section(&sections, SectionId::Data) {
            None => module.to_vec(),
            Some(data) => {
                let memory = find_section(&sections, SectionId::Memory)?;
                heap = Some(heap_module(memory, data)?);
                importing_memory(&sections, memory)?
            }
        };
        Some(Self { name: format!("{PREFIX}{}", hex::encode(Sha256::digest(&wasm))), wasm, position, heap })
    }
}

/// A module that only exports this memory, filled with this data. None if that module is not valid.
fn heap_module(memory: &RawSection<'_>, data: &RawSection<'_>) -> Option<wasm_encoder::Module> {
    let mut heap = wasm_encoder::Module::new();
    heap.section(memory);
    heap.section(ExportSection::new().export("memory", ExportKind::Memory, 0));
    heap.section(data);
    wasmparser::validate(heap.as_slice()).ok()?;
    Some(heap)
}

/// The module without its data, and with an import in place of its only memory. If its code refers to the data, the
/// result is not valid.
fn importing_memory(sections: &[RawSection<'_>], memory: &RawSection<'_>) -> Option<Vec<u8>> {
    let memories = wasmparser::MemorySectionReader::new(BinaryReader::new(memory.data, 0)).ok()?;
    let [memory] = memories.into_iter().collect::<Result<Vec<_>, _>>().ok()?[..] else { return None };
    let imports = with_heap_import(find_section(sections, SectionId::Import)?.data, memory)?;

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

/// The contents of an import section, with the heap's memory added. None if a memory is imported already.
fn with_heap_import(old: &[u8], memory: wasmparser::MemoryType) -> Option<Vec<u8>> {
    for import in wasmparser::ImportSectionReader::new(BinaryReader::new(old, 0)).ok()?.into_imports() {
        if matches!(import.ok()?.ty, wasmparser::TypeRef::Memory(_)) {
            return None;
        }
    }

    let mut reader = BinaryReader::new(old, 0);
    let old_count = reader.read_var_u32().ok()?;
    let mut imports = Vec::new();
    (old_count + 1).encode(&mut imports);
    imports.extend(&old[reader.current_position()..]);

    // The import has no minimum size, since that would change with the rule, and so would the library's digest.
    HEAP.encode(&mut imports);
    "memory".encode(&mut imports);
    wasm_encoder::EntityType::Memory(wasm_encoder::MemoryType { minimum: 0, ..memory.into() }).encode(&mut imports);
    Some(imports)
}

/// Renumbers modules and instances. The heaps and their instances come first in the shell, so all others move up by
/// the number of heaps.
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

/// The component with an import in place of each library. `compiled` has the module of each library.
pub fn shell(component: &[u8], libraries: &[Library], compiled: &[Arc<Module>]) -> anyhow::Result<Vec<u8>> {
    let mut shell = wasm_encoder::Component::new();
    // For each heap, the position of the module that it came from.
    let mut heaps = Vec::new();
    for library in libraries {
        let Some(heap) = &library.heap else { continue };
        shell.section(&wasm_encoder::ModuleSection(heap));
        shell.section(InstanceSection::new().instantiate(heaps.len() as u32, Vec::<(&str, ModuleArg)>::new()));
        heaps.push(library.position);
    }

    let mut shift = Shift(heaps.len() as u32);
    let mut position = 0;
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

        if is_module(&section) {
            position += 1;
        }
    }
    Ok(shell.finish())
}

/// Renumbers a section of instances, and passes each library its heap as one more argument.
fn instances(
    old: SectionLimited<'_, Instance<'_>>,
    heaps: &[u32],
    shift: &mut Shift,
) -> anyhow::Result<InstanceSection> {
    let mut instances = InstanceSection::new();
    for instance in old {
        match instance? {
            Instance::Instantiate { module_index, args } => {
                let mut args: Vec<_> =
                    args.iter().map(|arg| (arg.name, ModuleArg::Instance(shift.instance_index(arg.index)))).collect();
                if let Some(heap) = heaps.iter().position(|&owner| owner == module_index) {
                    args.push((HEAP, ModuleArg::Instance(heap as u32)));
                }
                instances.instantiate(shift.module_index(module_index), args);
            }
            exports => shift.parse_instance(&mut instances, exports)?,
        }
    }
    Ok(instances)
}
