//! Lets programs be linked against the shim as if it were NVIDIA's library.
//!
//! At run time, the loader finds in NVIDIA's library whatever the shim does not define. A linker
//! does not, so Triton and `nvcc` would fail on `cuGetErrorName`. But the two read different parts
//! of an ELF file: the linker its section headers, and the loader its program headers. So the shim
//! gets a second symbol table that only the section headers point to, with every name of the node's
//! own NVIDIA library. Calls to those still go straight to NVIDIA's code.
//!
//! The shim also hides each function of its own that NVIDIA's library lacks, because programs choose
//! among versions of a function by looking for their names.

use std::{collections::BTreeSet, fs::File, path::Path};

use anyhow::{Context, Result};
use object::{
    LittleEndian as LE, ReadCache, ReadRef, U32, U64, elf,
    pod::{bytes_of_slice, slice_from_bytes_mut},
    read::elf::{FileHeader, Sym},
};
use tranche_shim::format::FORWARDED;

/// A debugger looks these up in the library that has the soname, and would find the stub.
const DEBUGGER_PREFIX: &[u8] = b"cudbg";

type Header = elf::FileHeader64<LE>;
type Section = elf::SectionHeader64<LE>;
type Symbol = elf::Sym64<LE>;

pub type Names = BTreeSet<Vec<u8>>;

fn is_exported_function(symbol: &Symbol) -> bool {
    !symbol.is_undefined(LE)
        && symbol.st_type() == elf::STT_FUNC
        && symbol.st_bind() != elf::STB_LOCAL
}

fn functions<'a>(data: impl ReadRef<'a>) -> Result<Names> {
    let symbols = Header::parse(data)?
        .sections(LE, data)?
        .symbols(LE, data, elf::SHT_DYNSYM)?;
    let exported = symbols.iter().filter(|symbol| is_exported_function(symbol));
    exported
        .map(|symbol| Ok(symbols.symbol_name(LE, symbol)?.to_vec()))
        .collect()
}

/// The functions that a library exports. Only its tables are read, since it can have 100 MiB.
pub fn functions_of(library: &Path) -> Result<Names> {
    let read = || functions(&ReadCache::new(File::open(library)?));
    read().with_context(|| format!("reading the exports of {}", library.display()))
}

/// `library`, in which a linker finds `names`, and neither it nor the loader finds any other.
pub fn with_exports(library: &[u8], names: &Names) -> Result<Vec<u8>> {
    let header = Header::parse(library)?;
    let sections = header.sections(LE, library)?;
    let table = sections.symbols(LE, library, elf::SHT_DYNSYM)?;
    let name_of = |symbol: &Symbol| table.symbol_name(LE, symbol).unwrap_or_default();
    let stub = *table
        .iter()
        .find(|symbol| name_of(symbol) == FORWARDED.as_bytes())
        .context("the shim has no stub for forwarded functions")?;

    let mut file = library.to_vec();
    let mut symbols: Vec<Symbol> = table.symbols().to_vec();
    for symbol in &mut symbols {
        if is_exported_function(symbol) && !names.contains(name_of(symbol)) {
            // A weak symbol that is not defined keeps its place in the hash table, and means nothing.
            *symbol = Symbol {
                st_name: symbol.st_name,
                ..Symbol::default()
            };
            symbol.set_st_info(elf::STB_WEAK, elf::STT_NOTYPE);
        }
    }
    let loaders_table = sections.section(table.section())?.sh_offset.get(LE) as usize;
    let hidden = bytes_of_slice(&symbols);
    file.get_mut(loaders_table..loaders_table + hidden.len())
        .context("no symbol table")?
        .copy_from_slice(hidden);

    // The old strings keep their offsets, because the library's soname is among them.
    let old_strings = sections.section(table.string_section())?;
    let mut strings = object::read::elf::SectionHeader::data(old_strings, LE, library)?.to_vec();
    let own = functions(library)?;
    for name in names
        .difference(&own)
        .filter(|name| !name.starts_with(DEBUGGER_PREFIX))
    {
        symbols.push(Symbol {
            st_name: U32::new(LE, strings.len().try_into()?),
            ..stub
        });
        strings.extend(name.iter().chain(&[0]));
    }

    let mut append = |content: &[u8]| {
        file.resize(file.len().next_multiple_of(8), 0);
        file.extend(content);
        (file.len() - content.len(), content.len())
    };
    let moved = [
        (table.section(), append(bytes_of_slice(&symbols))),
        (table.string_section(), append(&strings)),
    ];
    let headers = file
        .get_mut(header.e_shoff(LE) as usize..)
        .context("no section headers")?;
    let (headers, _) = slice_from_bytes_mut::<Section>(headers, sections.len())
        .ok()
        .context("no section headers")?;
    for (index, (offset, size)) in moved {
        headers[index.0].sh_offset = U64::new(LE, offset as u64);
        headers[index.0].sh_size = U64::new(LE, size as u64);
    }
    // A table of versions has one entry for each symbol, and would now be too short.
    for versions in headers
        .iter_mut()
        .filter(|section| section.sh_type.get(LE) == elf::SHT_GNU_VERSYM)
    {
        versions.sh_type = U32::new(LE, elf::SHT_PROGBITS);
    }
    Ok(file)
}
