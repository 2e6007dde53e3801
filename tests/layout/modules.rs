//! Reads a crate's source into a tree of modules, each with the names that it defines and the paths
//! that it mentions. Code under `#[cfg(test)]` is left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use syn::{
    Attribute, ImplItem, Item, ItemMod, UseTree, Visibility,
    buffer::{Cursor, TokenBuffer},
    visit::{self, Visit},
};

/// A path such as `crate::host::Paths`, split at each `::`.
pub type Segments = Vec<String>;

/// All modules of a crate, by their path from the crate's root. The root's path is empty.
pub type Modules = BTreeMap<Segments, Module>;

/// Returns the text of a source file, or `None` if there is no such file.
pub type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

#[derive(Default)]
pub struct Module {
    /// The module whose file holds this one. It is another module only for an inline `mod`.
    pub file: Segments,
    pub defined: BTreeSet<String>,
    /// What each name that `use` or `pub use` brings in stands for.
    pub imports: BTreeMap<String, Segments>,
    /// The paths in front of each `::*`.
    pub globs: Vec<Segments>,
    /// The paths that the code depends on. A path that is only re-exported is not among them.
    pub mentioned: BTreeSet<Segments>,
}

/// Reads the crate that starts at `root`, which is a `lib.rs` or the main file of a program.
pub fn read_crate(root: &Path, read_file: ReadFile) -> Modules {
    let mut reader = Reader {
        read_file,
        modules: Modules::new(),
    };
    reader.read_file_module(&[], root, root.parent().unwrap());
    reader.modules
}

struct Reader<'a> {
    read_file: ReadFile<'a>,
    modules: Modules,
}

impl Reader<'_> {
    /// `dir` is the folder that holds the files of the module's children.
    fn read_file_module(&mut self, name: &[String], file: &Path, dir: &Path) {
        let shown = file.display();
        let source = (self.read_file)(file).unwrap_or_else(|| panic!("cannot read {shown}"));
        let parsed = syn::parse_file(&source).unwrap_or_else(|error| panic!("{shown}: {error}"));
        self.read_items(name, name, &parsed.items, dir);
    }

    fn read_items(&mut self, name: &[String], file: &[String], items: &[Item], dir: &Path) {
        let mut module = Module {
            file: file.to_vec(),
            ..Module::default()
        };
        for item in items.iter().filter(|item| !is_test_only(attributes(item))) {
            if let Item::Mod(child) = item {
                self.read_child(name, file, child, dir);
            } else {
                module.defined.extend(defined_name(item));
                module.visit_item(item);
            }
        }
        self.modules.insert(name.to_vec(), module);
    }

    fn read_child(&mut self, parent: &[String], file: &[String], child: &ItemMod, dir: &Path) {
        let name = joined(parent, &child.ident);
        let child_dir = dir.join(child.ident.to_string());
        match &child.content {
            Some((_, items)) => self.read_items(&name, file, items, &child_dir),
            None => self.read_file_module(&name, &self.file_of(&child_dir), &child_dir),
        }
    }

    /// The module that owns the folder `x` is either in `x.rs` or in `x/mod.rs`.
    fn file_of(&self, dir: &Path) -> PathBuf {
        let beside = dir.with_extension("rs");
        match (self.read_file)(&beside) {
            Some(_) => beside,
            None => dir.join("mod.rs"),
        }
    }
}

pub fn joined(path: &[String], last: impl ToString) -> Segments {
    [path, &[last.to_string()]].concat()
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        syn::Meta::List(list) => list.path.is_ident("cfg") && list.tokens.to_string() == "test",
        _ => false,
    })
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

impl Module {
    fn add_use_tree(&mut self, prefix: &[String], tree: &UseTree, is_re_export: bool) {
        let (original, alias) = match tree {
            UseTree::Path(path) => {
                return self.add_use_tree(&joined(prefix, &path.ident), &path.tree, is_re_export);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use_tree(prefix, tree, is_re_export);
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        let path = if original == "self" {
            prefix.to_vec()
        } else {
            joined(prefix, original)
        };
        if !is_re_export {
            self.mentioned.insert(path.clone());
        }
        let name = alias.unwrap_or_else(|| path.last().unwrap().clone());
        self.imports.entry(name).or_insert(path);
    }

    /// A macro's arguments need not be Rust, so each run of names joined by `::` counts as a path.
    fn add_paths_in_tokens(&mut self, mut cursor: Cursor) {
        let mut follows_dot = false;
        while let Some((token, next)) = cursor.token_tree() {
            if let Some((inside, ..)) = cursor.any_group() {
                self.add_paths_in_tokens(inside);
                cursor = next;
            } else if let Some((path, rest)) = path_at(cursor) {
                let is_field_or_method = follows_dot && path.len() == 1;
                if !is_field_or_method {
                    self.mentioned.insert(path);
                }
                cursor = rest;
            } else {
                cursor = next;
            }
            follows_dot = token.to_string() == ".";
        }
    }
}

/// Returns the path that starts at the cursor, and what follows it.
fn path_at(cursor: Cursor) -> Option<(Segments, Cursor)> {
    let (first, mut rest) = cursor.ident()?;
    let mut path = vec![first.to_string()];
    while let Some((name, next)) = skip_colon(rest)
        .and_then(skip_colon)
        .and_then(Cursor::ident)
    {
        path.push(name.to_string());
        rest = next;
    }
    Some((path, rest))
}

fn skip_colon(cursor: Cursor) -> Option<Cursor> {
    let (punctuation, rest) = cursor.punct()?;
    (punctuation.as_char() == ':').then_some(rest)
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_re_export = !matches!(item.vis, Visibility::Inherited);
        self.add_use_tree(&[], &item.tree, is_re_export);
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_only(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|part| part.ident.to_string());
        self.mentioned.insert(segments.collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.add_paths_in_tokens(TokenBuffer::new2(invocation.tokens.clone()).begin());
    }

    // The paths in `#[doc]` and in `pub(in path)` are not imports.
    fn visit_attribute(&mut self, _: &Attribute) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}
