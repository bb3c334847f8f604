//! Writes down the imports and exports of a compiled core module, so that a component can import it.

use wasm_encoder::{EntityType, GlobalType, MemoryType, ModuleType, RefType, TableType, ValType};
use wasmtime::{ExternType, Module, Mutability};

/// None if the module has a type that no interpreter uses, such as a garbage-collected reference.
pub fn module_type(module: &Module) -> Option<ModuleType> {
    let mut declared = ModuleType::new();
    for import in module.imports() {
        let ty = entity_type(import.ty(), &mut declared)?;
        declared.import(import.module(), import.name(), ty);
    }
    for export in module.exports() {
        let ty = entity_type(export.ty(), &mut declared)?;
        declared.export(export.name(), ty);
    }
    Some(declared)
}

/// Converts the type of an import or an export. A function's type is added to `declared`, and referred to by its index.
fn entity_type(ty: ExternType, declared: &mut ModuleType) -> Option<EntityType> {
    Some(match ty {
        ExternType::Func(function) => {
            let params: Vec<_> = function.params().map(value_type).collect::<Option<_>>()?;
            let results: Vec<_> = function.results().map(value_type).collect::<Option<_>>()?;
            declared.ty().function(params, results);
            EntityType::Function(declared.type_count() - 1)
        }
        ExternType::Global(global) => EntityType::Global(GlobalType {
            val_type: value_type(global.content().clone())?,
            mutable: global.mutability() == Mutability::Var,
            shared: false,
        }),
        ExternType::Table(table) if wasmtime::RefType::eq(table.element(), &wasmtime::RefType::FUNCREF) => {
            EntityType::Table(TableType {
                element_type: RefType::FUNCREF,
                table64: table.is_64(),
                minimum: table.minimum(),
                maximum: table.maximum(),
                shared: false,
            })
        }
        ExternType::Memory(memory) => EntityType::Memory(MemoryType {
            minimum: memory.minimum(),
            maximum: memory.maximum(),
            memory64: memory.is_64(),
            shared: memory.is_shared(),
            page_size_log2: None,
        }),
        _ => return None,
    })
}

fn value_type(ty: wasmtime::ValType) -> Option<ValType> {
    Some(match ty {
        wasmtime::ValType::I32 => ValType::I32,
        wasmtime::ValType::I64 => ValType::I64,
        wasmtime::ValType::F32 => ValType::F32,
        wasmtime::ValType::F64 => ValType::F64,
        wasmtime::ValType::V128 => ValType::V128,
        wasmtime::ValType::Ref(_) => return None,
    })
}
